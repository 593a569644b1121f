"""A run's README.md, which the Hugging Face Hub shows as its model card."""

from pathlib import Path
from typing import Any

from pmps.run.files import write_atomically
from pmps.settings import Settings

CARD = """---
{base_model}tags: [pmps, latent-reasoning]
---

# {name}

`{model}`, trained with the method `{method}` on {data} by the reference implementation of
[Prototype-Mediated Process Supervision](https://arxiv.org/abs/2609.09928). `config.json` has every setting, and
`metrics.jsonl` the training curves. With that package installed:

```python
import pmps

run = pmps.load("FOLDER_OR_HUB_ID")
print(run.ask("Ann has 3 bags of 6 eggs. How many eggs has she?"))
```
"""


def write_card(settings: Settings, results: dict[str, dict[str, Any]]) -> None:
    """A README.md that is already there is the user's, or has been edited by them, and stays."""
    path = Path(settings.out) / "README.md"
    if path.exists():
        return
    local = Path(settings.model).is_absolute()
    text = CARD.format(
        base_model="" if local or settings.model == "tiny" else f"base_model: {settings.model}\n",
        name=path.resolve().parent.name,
        model=Path(settings.model).name if local else settings.model,
        method=settings.method,
        data=", ".join(f"`{Path(source).name}`" for source in settings.data),
    )
    if local:
        text += "\nThe base model was a local folder: give `pmps.load` your copy of it as `model=`.\n"
    if results:
        text += "\n| test set | questions | accuracy | 95% interval |\n|---|---|---|---|\n"
    for name, result in results.items():
        low, high = result["interval"]
        text += f"| {name} | {result['n']} | {result['accuracy']:.2%} | {low:.1%} to {high:.1%} |\n"
    write_atomically(path, text)
