"""What all backbone families share. Methods and plugins import it through `harness.kit.backbones`."""
