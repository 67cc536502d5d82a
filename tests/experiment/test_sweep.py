"""A sweep runs each cell once, alone, and averages only what is whole."""

import json
import statistics

import pandas
import pytest
import torch
from sweeping import DATA, Fussy, sweep, trained

import ucl_fast as uf
from ucl_fast.experiment import checkpoint, report
from ucl_fast.experiment import sweep as sweep_module
from ucl_fast.experiment.sweep_cells import to_folder_name


@pytest.fixture(autouse=True)
def no_pages(monkeypatch):
    monkeypatch.setattr(checkpoint, "write_report", lambda *_: None)
    monkeypatch.setattr(sweep_module, "write_sweep_report", lambda *_: None)


def test_the_frame_has_the_mean_and_sample_deviation_of_plain_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = sweep({"a": trained(), "b": trained("wa")}, order_seeds=[5, 1, 2], step_sizes=[2, 3])
    assert not list(tmp_path.iterdir())
    frame = table.frame.set_index(["method", "step_size", "detector", "metric"])
    assert list(frame.columns) == ["mean", "std", "n"] and len(frame) == 2 * 2 * (4 + 5)
    options = {"step_size": 2, "detectors": ["energy"]}
    runs = [uf.run(trained("wa")(seed), DATA, order_seed=seed, **options) for seed in (5, 1, 2)]
    for column, values in {
        ("", "final_accuracy"): [run["steps"][-1]["accuracy"] for run in runs],
        ("", "average_accuracy"): [run["average"]["accuracy"] for run in runs],
        ("", "forgetting"): [run["steps"][-1]["forgetting"] for run in runs],
        ("energy", "auroc"): [run["average"]["ood"]["energy"]["auroc"] for run in runs],
    }.items():
        expected = [statistics.fmean(values), statistics.stdev(values), 3]
        assert frame.loc["b", 2, *column].tolist() == expected and expected[1] > 0
    each = table.runs.query("method == 'b' and step_size == 2 and metric == 'auroc'")
    assert each.value.tolist() == values and each.seed.tolist() == [5, 1, 2]


def test_one_run_has_no_deviation_and_one_task_no_detector():
    table = sweep(order_seed=3, tasks=1)
    assert table.frame["std"].isna().all() and set(table.frame.n) == {1}
    assert table.detectors == [] and "±" not in table.to_markdown()
    assert not table.plot().axes[0].collections


def test_seeds_are_crossed_with_orders():
    runs = sweep(order_seeds=[1, 2], seeds=[7, 8], tasks=1).runs.query("metric == 'forgetting'")
    assert runs[["order_seed", "seed"]].to_numpy().tolist() == [[1, 7], [1, 8], [2, 7], [2, 8]]


def test_a_stopped_sweep_resumes_and_a_wider_one_trains_only_the_new_runs(tmp_path):
    names, epochs = [], []

    def stop(epoch):
        if (names[-1], epoch.task) == ("a-step2-order2-seed2", 2):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sweep(order_seeds=[1, 2], out=tmp_path, on_run=names.append, on_epoch=stop)
    methods = {"b": trained("wa"), "a": trained()}
    wide = sweep(
        methods,
        order_seeds=[2, 1],
        out=tmp_path,
        on_run=names.append,
        on_epoch=lambda epoch: epochs.append((names[-1][0], epoch.task)),
    )
    assert epochs == [("a", 2), ("a", 3), *[("b", 1), ("b", 2), ("b", 3)] * 2]
    pandas.testing.assert_frame_equal(wide.frame, sweep(methods, order_seeds=[2, 1]).frame)


def test_another_run_in_a_folder_is_refused_before_any_is_trained(tmp_path):
    sweep(order_seeds=[1], out=tmp_path)
    with pytest.raises(FileExistsError, match=r"another lr \(0.1 there, 0.2 here\)") as error:
        sweep({"new": trained(), "a": trained(lr=0.2)}, order_seeds=[1], out=tmp_path)
    assert "a-step2-order1-seed1" in error.value.__notes__[0]
    assert [path.name for path in tmp_path.iterdir()] == ["a-step2-order1-seed1"]
    with pytest.raises(FileExistsError, match="holds a run or a learner"):
        sweep(out=tmp_path / "a-step2-order1-seed1")


def test_a_sweep_starts_from_the_runs_that_another_has(tmp_path):
    sweep(order_seeds=[1], out=tmp_path)
    epochs = []
    options = {"order_seeds": [1, 2], "detectors": ["knn"]}
    table = sweep(**options, start_from=tmp_path, on_epoch=epochs.append)
    assert len(epochs) == 3
    pandas.testing.assert_frame_equal(table.frame, sweep(**options).frame)
    with pytest.raises(ValueError, match="has none of this sweep's runs"):
        sweep(order_seeds=[2], start_from=tmp_path)


def test_what_a_function_draws_is_fixed_by_the_seed(shapes, tmp_path):
    def make(seed):
        backbone = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 4))
        return uf.Learner(backbone=backbone, epochs=1, seed=seed)

    options = {"order_seeds": [1, 2], "step_size": 2, "tasks": 1, "out": tmp_path}
    before = torch.get_rng_state()
    first = uf.sweep({"a": make}, shapes, **options)
    assert torch.equal(before, torch.get_rng_state())
    assert len({run["config"]["backbone_checksum"] for run in first.results["a", 2]}) == 2
    assert uf.sweep({"a": make}, shapes, **options).results == first.results


class Drifting(Fussy):
    """Scores otherwise once it has been used."""

    def predict_logits(self, logits):
        self.widest += 1
        return super().predict_logits(logits) * (1 if self.widest < 13 else -1)


class Tiring(uf.Finetune):
    """Learns otherwise once it has been used."""

    def __init__(self):
        super().__init__()
        self.steps = []

    def loss(self, step):
        self.steps.append(0)
        return super().loss(step) / len(self.steps)


def test_no_object_carries_anything_from_one_run_to_the_next():
    detector, method = Drifting(10), Tiring()
    both = sweep({"a": trained(method)}, order_seeds=[1, 2], detectors=[detector])
    alone = sweep({"a": trained(Tiring())}, order_seeds=[2], detectors=[Drifting(10)])
    ours, theirs = both.results["a", 2][1], alone.results["a", 2][0]
    assert ours["average"] == theirs["average"] and ours["config"] == theirs["config"]
    assert (detector.widest, method.steps) == (10, [])


def test_a_detector_that_missed_a_step_or_a_run_has_no_mean():
    detectors = {"early": Fussy(3), "energy": "energy"}
    table = sweep(order_seeds=[1, 2], step_sizes=[2, 3], detectors=detectors)
    early = table.frame.query("detector == 'early' and metric == 'auroc'")
    assert early.n.tolist() == [0, 2] and early["mean"].isna().tolist() == [True, False]
    assert table.left_out == ["early has no mean for a at step size 2: too many classes."]
    assert table.main_detector == "energy"
    assert table.to_rows(metrics=["auroc"])[1][3] == "\N{EN DASH}"
    del table.results["a", 3][0]["average"]["ood"]["early"]
    assert set(table.frame.query("detector == 'early'").n) == {0}


def test_the_band_is_one_deviation_about_the_mean():
    table = sweep(order_seeds=[1, 2])
    axes, final = table.plot().axes[0], table.frame.iloc[0]
    assert axes.lines[0].get_xydata()[-1].tolist() == pytest.approx([6, final["mean"]])
    ends = [y for x, y in axes.collections[0].get_paths()[0].vertices if x == 6]
    assert max(ends) - min(ends) == pytest.approx(2 * final["std"])


def test_names_make_safe_and_distinct_folders():
    names = [
        "wa",
        "WA",
        "w a",
        "w-a",
        "w/a",
        "../wa",
        ".",
        "é",
        "è",
        "\ud800",
        "x" * 300,
        "x" * 301,
    ]
    folders = [to_folder_name(name) for name in [*names, to_folder_name("WA")]]
    assert len({folder.lower() for folder in folders}) == len(folders) and folders[0] == "wa"
    assert all(f[0].isalnum() and f.isascii() and "/" not in f and len(f) < 50 for f in folders)


def test_names_stay_text_in_every_file(tmp_path, monkeypatch):
    monkeypatch.setattr(sweep_module, "write_sweep_report", report.write_sweep_report)
    name = "=<b>|a_b & $\\x$\n[1]"
    options = {"detectors": {"_$^$": "energy"}, "true_labels": True}
    table = sweep({name: trained()}, order_seeds=[1, 2], out=tmp_path, **options)
    markdown, latex, page = (
        (tmp_path / file).read_text(encoding="utf-8")
        for file in ("table.md", "table.tex", "report.html")
    )
    assert r"| =\<b\>\|a_b \& \$\\x\$ \[1\] |" in markdown and r"\_\$^\$ AUROC" in markdown
    assert r"=\textless{}b\textgreater{}\textbar{}a\_b \& \$\textbackslash{}x\$ {[}1{]} &" in latex
    assert latex.isascii() and "Method (true labels)" in latex and "an upper bound" in page
    assert "<b>" not in page and "&lt;b&gt;" in page and (tmp_path / "plot.png").exists()
    stored = pandas.read_csv(tmp_path / "table.csv")
    assert set(stored.method) == {"'" + name}
    assert stored["std"].tolist() == pytest.approx(table.frame["std"].tolist(), rel=1e-12)
    configs = [json.loads(path.read_text())["config"] for path in tmp_path.glob("*/results.json")]
    assert sorted(config["seed"] for config in configs) == [1, 2]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"methods": [trained()]}, TypeError, "methods is a list"),
        ({"methods": {}}, ValueError, "methods is empty"),
        ({"methods": {1: trained()}}, TypeError, "the key 1"),
        ({"methods": {"a": trained()(0)}}, TypeError, "is a Learner; expected a function"),
        ({"methods": {"a": trained(), "b": lambda seed: None}}, TypeError, "returned a NoneType"),
        ({"methods": {"a": trained(), "b": trained("nothing")}}, ValueError, "method is"),
        ({"methods": {"a": trained(), "b": trained(memory=3)}}, ValueError, "memory"),
        ({"methods": {"a": lambda seed: trained()(0)}, "seeds": [1, 2]}, ValueError, "twice"),
        ({"order_seeds": [1, 1]}, ValueError, "none twice"),
        ({"order_seeds": []}, ValueError, "at least one"),
        ({"order_seeds": 3}, TypeError, "order_seeds is 3"),
        ({"step_sizes": [2, 7]}, ValueError, "smaller step size"),
        ({"step_sizes": [2], "step_size": 2}, ValueError, "both given"),
        ({"order_seeds": [1], "class_order": [5, 4, 3, 2, 1, 0]}, ValueError, "both given"),
        ({"epochs": 2}, TypeError, "unexpected keyword argument 'epochs'"),
        ({"detectors": ["nothing"]}, ValueError, "detector is 'nothing'"),
    ],
)
def test_a_mistake_shows_before_any_run(options, error, message, tmp_path):
    with pytest.raises(error, match=message):
        sweep(**options, out=tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_table_refuses_unknown_columns():
    table = sweep(order_seeds=[1])
    with pytest.raises(ValueError, match="metrics has 'acc'; expected one of final_accuracy"):
        table.to_latex(metrics=["acc"])
    with pytest.raises(TypeError, match="detectors is 'energy'; expected a list"):
        table.to_markdown(detectors="energy")
    with pytest.raises(ValueError, match="detector has 'knn'"):
        table.plot(detector="knn")


def test_a_stated_order_is_repeated_with_each_seed(tmp_path):
    table = sweep(class_order=reversed(range(6)), seeds=[3, 4], out=tmp_path)
    assert [run["config"]["classes"][0] for run in table.results["a", 2]] == [["5", "4"]] * 2
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a-step2-seed3", "a-step2-seed4"]
