"""Fine-tunes distilgpt2 with LoRA and an average, resumes halfway, and saves the averaged adapter.

It takes a few minutes on a CPU, and needs peft. The text is Python's own help, or `--text FILE`.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

from tadema.integrations.transformers import EMACallback
from tadema.schedules import Tanh

MODEL = "distilbert/distilgpt2"
LENGTH = 64  # tokens in a sample


class StopAtFirstCheckpoint(TrainerCallback):
    """Stands for a job that is interrupted."""

    def on_save(self, args, state, control, **kwargs):
        control.should_training_stop = True


def load_samples(file: Path | None) -> list[dict[str, torch.Tensor]]:
    text = file.read_text(encoding="utf-8") if file else "\n\n".join(topics.values())
    # A paragraph that comes twice could be both trained and validated on.
    paragraphs = dict.fromkeys(" ".join(paragraph.split()) for paragraph in text.split("\n\n"))
    tokens = AutoTokenizer.from_pretrained(MODEL)("\n".join(paragraphs), verbose=False).input_ids
    rows = torch.tensor(tokens[: len(tokens) // LENGTH * LENGTH]).view(
        len(tokens) // LENGTH, LENGTH
    )
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row} for row in rows[order]]


def make_trainer(options, samples, *callbacks) -> Trainer:
    set_seed(0)
    lora = LoraConfig(r=8, lora_alpha=16, fan_in_fan_out=True, task_type="CAUSAL_LM")
    arguments = TrainingArguments(
        str(options.output),
        max_steps=options.steps,
        save_steps=options.steps // 2,
        logging_steps=10,
        per_device_train_batch_size=options.batch,
        learning_rate=0.003,
        lr_scheduler_type="constant",
        use_cpu=not torch.cuda.is_available(),
        report_to=[],
    )
    return Trainer(
        get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL), lora),
        arguments,
        train_dataset=samples[options.validation :],
        eval_dataset=samples[: options.validation],
        callbacks=list(callbacks),
    )


def make_callback() -> EMACallback:
    # Only the adapter trains, so only it is averaged. A short run wants a short warm-up.
    return EMACallback(Tanh(decay=0.95, tau=10), evaluate_live=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="a UTF-8 file to train on")
    parser.add_argument("--output", type=Path, default=Path("lora"))
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--validation", type=int, default=48, help="samples to hold out")
    options = parser.parse_args()
    if options.steps < 2:
        parser.error("--steps must be at least 2, as the run is resumed halfway")
    samples = load_samples(options.text)
    if len(samples) <= options.validation:
        parser.error(f"the text has {len(samples)} samples; give more, or a smaller --validation")

    trainer = make_trainer(options, samples, make_callback(), StopAtFirstCheckpoint())
    trainer.train()

    # A new trainer, as in a new process. The checkpoint has the average beside the adapter.
    checkpoint = options.output / f"checkpoint-{trainer.state.global_step}"
    callback = make_callback()
    trainer = make_trainer(options, samples, callback)
    trainer.train(resume_from_checkpoint=str(checkpoint))

    metrics = trainer.evaluate()
    losses = {"live": metrics["eval_loss_live"], "averaged": metrics["eval_loss"]}
    print(f"validation loss after {callback.ema.step} steps:")
    for name, loss in losses.items():
        print(f"  {name} {loss:.4f}" + " (better)" * (loss == min(losses.values())))

    folder = options.output / "average"
    callback.save_averaged(folder)
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(MODEL), folder)
    reloaded = Trainer(model, trainer.args).evaluate(trainer.eval_dataset)["eval_loss"]
    print(f"  reloaded {reloaded:.4f}, from {folder}")


if __name__ == "__main__":
    main()
