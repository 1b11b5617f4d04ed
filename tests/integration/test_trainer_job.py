import re
import runpy
import shutil
import sys

import numpy as np
import pytest
import torch
from support.common import TESTS, torchrun

transformers = pytest.importorskip("transformers")
import tokenizers  # noqa: E402
from support.jobs.trainer_runs import EVALUATED  # noqa: E402
from support.trainers import Draws, after, language_model, predict, table, train  # noqa: E402


@pytest.mark.slow
def test_two_ranks_train_resume_and_predict_as_one_does(tmp_path):
    alone = train(Draws(22), tmp_path / "one", 4, 2)
    torchrun(2, TESTS / "support/jobs/trainer_runs.py", tmp_path)
    ranks = [torch.load(tmp_path / f"seen.{rank}", weights_only=False) for rank in range(2)]

    def together(run):
        return {step: sorted(samples + ranks[1][run][step]) for step, samples in ranks[0][run].items()}

    assert together("fresh") == alone
    assert together("resumed") == after(alone, 4)
    assert train(Draws(22), tmp_path / "scratch", 2, 4, tmp_path / "two/checkpoint-2") == after(alone, 2)
    grouping = {"train_sampling_strategy": "group_by_length"}
    resumed = train(table(40), tmp_path / "scratch", 2, 4, tmp_path / "grouped/checkpoint-3", **grouping)
    assert resumed == after(together("grouped"), 3)
    assert ranks[0]["peers"] == ranks[1]["peers"] == alone
    assert ranks[0]["rates"] == (0.001, 0)

    expected = {count: predict(count, tmp_path / "scratch", transformers.Trainer) for count in EVALUATED}
    for seen in ranks:
        assert seen["outputs"] == [list(range(7)), list(range(0, 14, 2))]
        results = [*seen["predicted"].items(), *seen["as objects"].items(), (7, seen["predicted by peers"])]
        for count, (loss, targets, logits, labels) in results:
            assert (loss, targets) == (pytest.approx(expected[count][0], rel=1e-6), expected[count][1])
            np.testing.assert_allclose(logits, expected[count][2], atol=1e-6)
            np.testing.assert_array_equal(labels, expected[count][3])


@pytest.mark.slow
def test_the_example_resumes_to_the_same_loss(tmp_path, monkeypatch, capsys):
    words = tokenizers.ByteLevelBPETokenizer()
    words.train_from_iterator(["def"], special_tokens=["<end>"], min_frequency=2)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words._tokenizer, eos_token="<end>")
    for part in tokenizer, language_model(vocab_size=len(tokenizer)):
        part.save_pretrained(tmp_path / "model")
    options = {"model": tmp_path / "model", "output": tmp_path / "run", "documents": 30, "steps": 4, "save-steps": 2}
    monkeypatch.setattr(sys, "argv", ["finetune.py", *(f"--{name}={value}" for name, value in options.items())])

    def run():
        runpy.run_path(str(TESTS.parent / "examples/finetune.py"), run_name="__main__")
        return capsys.readouterr().out

    end, start = re.search(r"loss: (\S+), from (\S+)\.", run()).groups()
    assert float(end) < float(start)
    shutil.rmtree(tmp_path / "run/checkpoint-4")
    assert re.search(rf"Resuming from \S+checkpoint-2\..*Held-out loss: {end}\.", run(), re.DOTALL)
