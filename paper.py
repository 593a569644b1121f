"""The paper's own figures (Tables 1 to 3), printed beside ours. None of them was measured with this code."""

from presets import PRESETS
from sources import BENCHMARKS

# Accuracy in % on GSM8K-Aug, GSM-Hard, SVAMP and MultiArith.
TABLE = {
    ("gpt2", "cot"): (42.50, 9.25, 40.00, 92.22),
    ("gpt2", "coconut"): (36.50, 7.58, 34.67, 82.20),
    ("gpt2", "colar"): (11.07, 2.58, 15.00, 41.11),
    ("gpt2", "codi"): (40.86, 9.40, 40.00, 92.22),
    ("gpt2", "sim-cot"): (42.08, 9.40, 43.00, 93.89),
    ("gpt2", "pmps"): (44.35, 10.46, 48.33, 96.67),
    ("qwen2.5-0.5b", "pmps"): (45.03, 10.69, 54.00, 95.00),
    ("llama-3.2-1b", "pmps"): (56.56, 13.42, 63.67, 97.22),
    ("llama-3.2-3b", "pmps"): (63.46, 14.40, 71.33, 100.00),
}
MATH = {
    ("llama-3.2-3b", "pmps"): 11.0,
    ("llama-3.2-3b", "codi"): 8.8,
    ("qwen3-4b", "pmps"): 19.6,
    ("qwen3-4b", "codi"): 17.6,
}


def paper_accuracies(model: str, method: str) -> dict[str, float]:
    key = next((name for name, preset in PRESETS.items() if preset.model == model), model), method
    return dict(zip(BENCHMARKS, TABLE.get(key, ()), strict=False)) | ({"math": MATH[key]} if key in MATH else {})
