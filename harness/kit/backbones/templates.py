"""The prompt templates that a method averages for each class name."""

from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator
from torch import Tensor

from harness.api.method import Task
from harness.api.prompts import TEMPLATE_SETS
from harness.api.settings import Config, added_setting
from harness.kit.pretrained.backbone import Backbone


def _expand_text(value: Any) -> Any:
    """A text is the name of a set, or a single template. `--set` reads the bare template `{}` as a JSON object."""
    text = "{}" if value == {} else value
    return TEMPLATE_SETS.get(text, (text,)) if isinstance(text, str) else value


def _check_placeholders(templates: tuple[str, ...]) -> tuple[str, ...]:
    if any("{}" not in template for template in templates):
        raise ValueError(f"expected {' or '.join(TEMPLATE_SETS)}, or templates with {{}} where the name goes")
    return templates


Templates = Annotated[tuple[str, ...], BeforeValidator(_expand_text), AfterValidator(_check_placeholders)]


class TemplatesConfig(Config):
    more_templates: Templates = added_setting(())
    """Averaged with the data set's template: a list, one template, or `openai7` for OpenAI's selection of seven."""

    def encode_class_names(self, backbone: Backbone, task: Task) -> Tensor:
        """Unit features `[len(task.class_names), D]`: each name's mean over the templates."""
        if not self.more_templates:
            return backbone.text_features(task.prompts)
        return backbone.ensemble_features(task.class_names, [task.template, *self.more_templates])
