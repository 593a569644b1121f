"""The paper's own figures (Tables 1 to 3 of its version 1), printed beside ours. None was measured with this code."""

from pmps.data.sources import BENCHMARKS
from pmps.presets import PRESETS

# Tables 1 and 2: accuracy in % on GSM8K-Aug, GSM-Hard, SVAMP and MultiArith, after training on GSM8K-Aug.
GSM8K_AUG = {
    "gpt2": {
        "cot": (42.50, 9.25, 40.00, 92.22),
        "coconut": (36.50, 7.58, 34.67, 82.20),
        "colar": (11.07, 2.58, 15.00, 41.11),
        "codi": (40.86, 9.40, 40.00, 92.22),
        "sim-cot": (42.08, 9.40, 43.00, 93.89),
        "pmps": (44.35, 10.46, 48.33, 96.67),
    },
    "qwen2.5-0.5b": {
        "cot": (59.82, 16.91, 61.67, 97.78),
        "coconut": (15.69, 3.26, 26.33, 22.78),
        "colar": (29.57, 6.44, 37.00, 77.78),
        "latent-sft": (43.21, 9.86, 50.66, 91.67),
        "codi": (39.35, 9.33, 48.33, 83.89),
        "sim-cot": (42.08, 10.16, 51.67, 92.22),
        "pmps": (45.03, 10.69, 54.00, 95.00),
    },
    "llama-3.2-1b": {
        "cot": (63.00, 15.09, 66.33, 98.33),
        "coconut": (40.03, 8.42, 47.33, 83.89),
        "colar": (42.15, 8.95, 55.33, 91.67),
        "latent-sft": (48.82, 10.54, 50.33, 90.56),
        "codi": (53.90, 12.28, 56.00, 97.78),
        "sim-cot": (56.03, 12.36, 60.33, 97.22),
        "pmps": (56.56, 13.42, 63.67, 97.22),
    },
    "llama-3.2-3b": {
        "cot": (71.27, 20.52, 78.00, 100.00),
        "coconut": (11.98, 2.35, 14.67, 13.33),
        "colar": (57.39, 13.87, 69.00, 96.67),
        "codi": (54.28, 12.96, 67.00, 100.00),
        "sim-cot": (61.41, 14.03, 71.67, 97.22),
        "pmps": (63.46, 14.40, 71.33, 100.00),
    },
}
# Table 3: accuracy in % on MATH, after training on it.
MATH = {
    "llama-3.2-3b": {"cot": 21.00, "colar": 6.20, "codi": 8.80, "pmps": 11.00},
    "qwen3-4b": {"cot": 38.60, "colar": 18.40, "codi": 17.60, "pmps": 19.60},
}


def paper_accuracies(model: str, method: str, data: tuple[str, ...]) -> dict[str, float]:
    """By the name of the test set. Empty unless the paper trained this model, by this method, on this data."""
    name = next((name for name, preset in PRESETS.items() if preset.model == model), model)
    if data == ("gsm8k-aug",) and method in GSM8K_AUG.get(name, {}):
        return dict(zip(BENCHMARKS, GSM8K_AUG[name][method], strict=True))
    if data == ("math",) and method in MATH.get(name, {}):
        return {"math": MATH[name][method]}
    return {}
