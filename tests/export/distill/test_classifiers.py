import json
import random
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from tqdm.auto import tqdm

from tests.export.sources import write_encoder
from upwell_export import ExportError, distill_module, prune_module
from upwell_export.distill.examples import read_examples
from upwell_export.distill.pipeline import distill

CLASSIFIER = transformers.AutoModelForSequenceClassification
CLASSES = ["early", "late"]
QUICK = {"steps": 30, "learning_rate": 3e-3}


def examples(count, seed=0):
    """Words from the start of the alphabet, or from its end."""
    choices = random.Random(seed).choices
    return [("".join(choices(["abc", "xyz"][n % 2], k=3 + n % 5)), n % 2) for n in range(count)]


def write_lines(path, records):
    path.write_text("".join(json.dumps(each) + "\n" for each in records))
    return path


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    records = [{"text": text, "label": CLASSES[label]} for text, label in examples(200)]
    return write_lines(tmp_path_factory.mktemp("data") / "data.jsonl", records)


@pytest.fixture(scope="module")
def teacher(tmp_path_factory, data):
    """It has learnt from the hard labels alone."""
    folder = tmp_path_factory.mktemp("teacher")
    write_encoder(folder / "random", CLASSIFIER, id2label=dict(enumerate(CLASSES)))
    distill(*[str(folder / "random")] * 2, folder / "trained", data=data, hard_weight=1, **QUICK)
    return str(folder / "trained")


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    write_encoder(folder := tmp_path_factory.mktemp("encoder"), num_hidden_layers=1, hidden_size=16)
    return str(folder)


def test_a_bare_encoder_learns_the_classes_from_unlabelled_text_and_exports(
    teacher, encoder, tmp_path, exported
):
    (text := tmp_path / "texts.txt").write_text("\n".join(text for text, _ in examples(200)))
    summary = distill(teacher, encoder, tmp_path / "student", data=text, hard_weight=0, **QUICK)
    assert re.search(r"top-1 agreement +100.0% -> \d\d\.\d% -> 100.0%", str(summary))
    assert "accuracy" not in str(summary)
    _, run = exported(str(tmp_path / "student"), format="torchscript")
    texts, labels = zip(*examples(20, seed=1), strict=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "student")
    ids = tokenizer(list(texts), padding=True, return_tensors="pt").input_ids
    assert run(ids=ids, mask=(ids != 0).long(), types=0 * ids)[0].argmax(1).tolist() == list(labels)
    assert json.loads((tmp_path / "student" / "config.json").read_text())["label2id"] == {
        "early": 0,
        "late": 1,
    }


def test_a_classifier_resumes_to_the_same_weights_and_account(teacher, encoder, data, tmp_path, interrupted):
    unbroken = distill(teacher, encoder, tmp_path / "unbroken", data=data, steps=5)
    with interrupted(2):
        distill(teacher, encoder, tmp_path / "broken", data=data, steps=5)
    assert distill(teacher, encoder, tmp_path / "broken", data=data, steps=5).lines[2:] == unbroken.lines[2:]
    assert re.search(r"accuracy +100.0% ->", str(unbroken))
    first, second = (load_file(tmp_path / name / "model.safetensors") for name in ("unbroken", "broken"))
    torch.testing.assert_close(first, second, atol=0, rtol=0)


def test_the_teacher_reads_only_what_the_steps_will_use(teacher, encoder, data, tmp_path, interrupted):
    options = {"data": data, "steps": 3, "batch_size": 4}
    with interrupted(1):
        distill(teacher, encoder, tmp_path / "out", **options)
    assert len(load_file(tmp_path / "out.checkpoint/lessons.safetensors")["lessons"]) == 20 + 12
    summary = distill(teacher, encoder, tmp_path / "out", **options)
    assert re.match(r"Data: 12 examples .* 12 labelled, read 1 times; .* another 168$", summary.lines[0])


def test_a_number_that_is_also_the_name_of_another_class_is_refused(tmp_path):
    path = write_lines(tmp_path / "data.jsonl", [{"text": "a", "label": 1}])
    assert read_examples(path, ["0", "1"]) == [("a", 1)]
    with pytest.raises(ExportError, match='the class "1" or the class number 1, "2"'):
        read_examples(path, ["1", "2", "3"])


def test_keys_and_names_match_in_any_case(tmp_path):
    records = [
        {"Text": "a", "Label": "Late"},
        {"TEXT": "b", " label ": 0},
        {"text": "c", "label": 0, "Label": 1},
    ]
    path = write_lines(tmp_path / "data.jsonl", records)
    assert read_examples(path, CLASSES) == [("a", 1), ("b", 0), ("c", 0)]
    with pytest.raises(ExportError, match='both "Label" and "LABEL" could be "label"'):
        read_examples(write_lines(path, [{"text": "a", "Label": 0, "LABEL": 1}]), CLASSES)


def test_labels_are_names_numbers_or_absent(tmp_path):
    records = [{"text": "a", "label": label} for label in ("late", 0, 1.0, None, -1)] + [{"text": "a"}]
    path = write_lines(tmp_path / "data.jsonl", records)
    assert [label for _, label in read_examples(path, CLASSES)] == [1, 0, 1, -1, -1, -1]
    for label in ("later", 2, True, [0]):
        with pytest.raises(ExportError, match=r"line 7 has the label .* early, late"):
            read_examples(write_lines(path, [*records, {"text": "a", "label": label}]), CLASSES)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"num_labels": 3}, "has the classes LABEL_0, LABEL_1, LABEL_2"),
        ({"id2label": {0: "LATE", 1: "EARLY"}}, "has the classes LATE, EARLY, and the teacher early, late"),
        ({"problem_type": "multi_label_classification"}, "does not choose one of several classes"),
    ],
)
def test_a_student_with_other_classes_is_refused(teacher, data, tmp_path, config, cause):
    write_encoder(tmp_path / "student", CLASSIFIER, **config)
    with pytest.raises(ExportError, match=cause):
        distill(teacher, str(tmp_path / "student"), tmp_path / "out", data=data)


def test_a_classifier_needs_data(teacher, encoder, tmp_path):
    with pytest.raises(ExportError, match="Give --data"):
        distill(teacher, encoder, tmp_path / "out")
    with pytest.raises(ExportError, match="has 1 examples"):
        distill(teacher, encoder, tmp_path / "out", data=write_lines(tmp_path / "one.jsonl", [{"text": "a"}]))


def modules():
    torch.manual_seed(0)
    layers = [nn.Linear(6, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.05), nn.Linear(64, 3)]
    teacher, x = nn.Sequential(*layers).eval(), torch.randn(256, 6)
    student = prune_module(teacher, x, remove_channels=0.5, sparsity=0.25).module
    return teacher, student, TensorDataset(x, teacher(x).argmax(1))


def test_a_pruned_module_recovers_keeps_its_zeros_and_resumes(tmp_path, interrupted):
    teacher, student, dataset = modules()
    options = {"steps": 60, "batch_size": 64, "learning_rate": 1e-2, "hard_weight": 0}
    unbroken = distill_module(teacher, student, dataset, **options)
    with interrupted(30):
        distill_module(teacher, student, dataset, checkpoint=tmp_path / "saved", **options)
    with pytest.raises(ExportError, match="another student"):
        distill_module(teacher, unbroken, dataset, checkpoint=tmp_path / "saved", **options)
    resumed = distill_module(teacher, student, dataset, checkpoint=tmp_path / "saved", **options)
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), atol=0, rtol=0)
    x = torch.randn(500, 6)
    before, after = ((each(x).softmax(1) - teacher(x).softmax(1)).norm() for each in (student, resumed))
    assert after < before / 2
    assert torch.equal(resumed[0].weight == 0, student[0].weight == 0)


def test_ctrl_c_saves_even_if_it_has_ended_the_reader_of_the_progress_bar(tmp_path, monkeypatch, interrupted):
    def update(*_):
        raise BrokenPipeError

    monkeypatch.setattr(tqdm, "update", update)
    with interrupted(1):
        distill_module(*modules(), checkpoint=tmp_path / "saved")
    assert len(load_file(tmp_path / "saved/state.safetensors")["losses"]) == 1


def test_a_fault_of_the_dataset_is_not_blamed_on_the_checkpoint(tmp_path):
    class Files(list):
        def __getitem__(self, index):
            return (tmp_path / "absent.png").read_bytes() if index else super().__getitem__(0)

    teacher, student, dataset = modules()
    with pytest.raises(FileNotFoundError, match=r"absent\.png"):
        distill_module(teacher, student, Files(dataset), checkpoint=tmp_path / "saved")


def test_modules_and_labels_that_do_not_fit_are_refused():
    teacher, student, dataset = modules()
    with pytest.raises(ExportError, match=r"teacher gives \[16, 3\], and the student \[16, 4\]"):
        distill_module(teacher, nn.Linear(6, 4), dataset)
    with pytest.raises(ExportError, match="integer from 0 to 2"):
        distill_module(teacher, student, [(torch.ones(6), 3)])
    with pytest.raises(ExportError, match="must hold pairs"):
        distill_module(teacher, student, dataset.tensors[0])
    with pytest.raises(ExportError, match=r"Of a DataLoader, give its \.dataset"):
        distill_module(teacher, student, DataLoader(dataset))
    with pytest.raises(ExportError, match=r"^batch_size must be at least 1"):
        distill_module(teacher, student, dataset, batch_size=0)
    with pytest.raises(ExportError, match=r"^steps must be an int"):
        distill_module(teacher, student, dataset, steps=1e3)
