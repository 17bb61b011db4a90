#!/usr/bin/env bash
# The CUDA tests, the benchmarks and a short real run, in parts. It needs no network.
set -euo pipefail

parts="\
tests           pytest not compiled
tests-graphs    pytest cudagraphs
tests-kernels   pytest inductor and (supervised or fixmatch or freematch or ccl or resamples)
tests-kernels-2 pytest inductor and (owmatch or dwd)
tests-kernels-3 pytest inductor and (coop or promptsrc or finessl or gcd or cscowssl)
fixmatch        benchmarks supervised fixmatch freematch ccl
owmatch         benchmarks owmatch-simclr owmatch
dwd             benchmarks dwd-autoencoder dwd-classifier dwd-redraw
diffusion       benchmarks dwd-diffusion
coop            benchmarks coop-10 coop-100
promptsrc       benchmarks promptsrc-10 promptsrc-100
finessl         benchmarks finessl view-cache
frozen          benchmarks zsclip linear_probe gda transclip hybrid
discovery       benchmarks simgcd cscowssl textgcd
images          benchmarks augment encode-32px encode-photos encode-backbones prepare
commands        benchmarks start-up split cached-features zero-shot first-answer leaderboard reports memory
training        two minutes of FixMatch on cifar10-250@jpeg75"

usage="\
Usage: benchmarks/gpu.sh PART DIRECTORY [OPTION...]

Writes PART.log, and any results, to DIRECTORY. Further options go to pytest, python -m benchmarks or harness evaluate.
  WHEELS=DIR    Install these wheels and this checkout, offline, into a temporary directory. They must include hatchling.
  HARNESS_DATA  For training: the directory that holds the file from 'harness data pack cifar10@jpeg75'.
  DEVICE=cpu SIZE=tiny  Smoke-test without a GPU. SIZE may also be tenfold.

Parts:
$parts"

if [ $# -eq 0 ]; then
  echo "$usage"
  exit
fi
part=$1
if [ $# -lt 2 ] || ! read -r _ kind selection < <(awk -v part="$part" '$1 == part' <<<"$parts"); then
  echo "$usage" >&2
  exit 2
fi
mkdir -p "$2"
output_directory=$(realpath "$2")
shift 2
python=${PYTHON:-python3} device=${DEVICE:-cuda} size=${SIZE:-usual} wheels=${WHEELS:+$(realpath "$WHEELS")}
if [ -n "${HARNESS_DATA:-}" ]; then HARNESS_DATA=$(realpath "$HARNESS_DATA"); fi
cd "$(dirname "$0")/.."
temporary_directory=$(mktemp -d)
trap 'rm -rf "$temporary_directory"' EXIT
export PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1 HARNESS_CACHE=$temporary_directory/cache

install_packages() {
  "$python" -m pip install --quiet --no-index --no-deps --no-build-isolation --no-cache-dir --target "$@"
}

run_training() {
  local run=(--protocol ssl --benchmark cifar10-250@jpeg75 --method fixmatch --seed 0 --device "$device")
  local steps=(--preset quick --set steps=4)
  if [ "$size" != tiny ]; then
    count=$("$python" -m benchmarks.two_minutes "$device")
    steps=(--preset paper --set short_run=true --set "steps=$count")
    # Compile, as in the timed steps, even if the step count is below the threshold for compilation.
    export HARNESS_COMPILE=${HARNESS_COMPILE:-always}
  fi
  "$python" -m harness evaluate "${run[@]}" "${steps[@]}" --results "$temporary_directory/results" "$@"
  cp "$temporary_directory"/results/*.json "$output_directory"
}

main() {
  if [ -n "$wheels" ]; then
    # Methods and protocols are found through entry points, which only an installed package has.
    export PYTHONPATH=$temporary_directory/project:$temporary_directory/wheels${PYTHONPATH:+:$PYTHONPATH}
    install_packages "$temporary_directory/wheels" "$wheels"/*.whl
    install_packages "$temporary_directory/project" .
  fi
  # Without its device, pytest would skip every test and pass.
  "$python" -c "import torch; from harness.utils import hardware
print(hardware.get_device_name(hardware.choose_device('$device')), torch.__version__)"
  case $kind in
    pytest) HARNESS_TEST_DEVICE=$device "$python" -m pytest tests/test_gpu.py -v --tb=short -k "$selection" "$@" ;;
    benchmarks)
      read -ra jobs <<<"$selection"
      "$python" -m benchmarks "${jobs[@]}" --device "$device" --size "$size" --json "$output_directory/$part.json" "$@"
      ;;
    *) run_training "$@" ;;
  esac
}

main "$@" 2>&1 | tee "$output_directory/$part.log"
