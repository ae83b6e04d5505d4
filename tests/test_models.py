import importlib
import math
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import polars as pl
import pytest
import safetensors.torch
import torch
from helpers import run, run_json
from polars.testing import assert_frame_equal

from cobotstream.cell.errors import CellError
from cobotstream.models import fitting
from cobotstream.models.balance.qlearning import learn_policy
from cobotstream.models.catalog import load_predictor
from cobotstream.models.examples import slide
from cobotstream.models.motion import features as motion
from cobotstream.models.motion.training import STRETCH, Network
from cobotstream.storage.modelstore import MODELS
from cobotstream.storage.tables import stream_values
from cobotstream.workflows.starters import simulated_examples
from cobotstream.workflows.training import evaluate


@pytest.mark.parametrize("model", ["reach", "motion", "dynamics"])
def test_a_prediction_uses_neither_the_future_nor_the_labels(starters, model):
    table = simulated_examples(model, seed=1, share=0.03).filter(episode="0")
    later = pl.col("time_s") > 6
    spoiled = table.with_columns(
        pl.when(later).then(-pl.col(pl.Float32)).otherwise(pl.col(pl.Float32)).name.keep()
    )
    if model == "reach":
        spoiled = spoiled.with_columns(slot=pl.lit("A"))
    made = pl.col("made_at_s" if model == "motion" else "time_s") <= 6

    honest, after_spoiling = (evaluate(starters, model, rows)[1] for rows in (table, spoiled))
    assert_frame_equal(honest.filter(made), after_spoiling.filter(made))
    assert not honest.equals(after_spoiling)


def test_expected_angles_use_only_efforts_from_the_last_100_ms(starters):
    uneven = pl.int_range(pl.len()) % 9 % 4 == 0
    table = simulated_examples("dynamics", seed=1, share=0.03).filter(uneven)
    state = pl.col(r"^(position|velocity)_\d$")
    spoiled = table.with_columns(pl.when(pl.col("time_s") > 3).then(state + 1).otherwise(state).name.keep())

    honest, after_spoiling = (
        evaluate(starters, "dynamics", rows)[1].drop("contact") for rows in (table, spoiled)
    )
    assert_frame_equal(*(rows.filter(pl.col("time_s") <= 3.1) for rows in (honest, after_spoiling)))


def test_the_served_forecast_equals_torchs_and_keeps_every_bones_length(starters):
    table = simulated_examples("motion", seed=1, share=0.02)
    poses_m, hidden = motion.features(slide(motion.WINDOW, table, stream_values(table, "skeleton"))[1].values)
    network = Network(torch.tensor(poses_m)).eval()
    safetensors.torch.load_model(network, starters.models / "motion" / "starter" / "weights.safetensors")

    served_m, _ = load_predictor(starters, "motion").run(poses_m, hidden)
    np.testing.assert_allclose(
        served_m, network(torch.tensor(poses_m), torch.tensor(hidden).float())[0].detach(), atol=1e-5
    )
    last_m, forecast_m = (
        np.linalg.norm(p - p[:, motion.PARENTS], axis=2) for p in (poses_m[:, 0], served_m[:, -1])
    )
    np.testing.assert_allclose(forecast_m, last_m, atol=1e-5, rtol=STRETCH)
    assert STRETCH <= 0.02


def test_a_point_that_is_never_seen_gets_no_forecast_but_the_others_do(starters):
    table = simulated_examples("motion", seed=1, share=0.02).with_columns(left_wrist_x=math.nan)
    scores, forecasts = evaluate(starters, "motion", table)

    assert forecasts["left_wrist_y"].is_nan().all()
    assert scores["error"] < scores["naive_error"]


@pytest.mark.parametrize("tilt_deg", np.linspace(-10, 10, 21))
def test_the_q_table_levels_any_tilt_within_four_moves(policy, tilt_deg):
    tilt_rad = np.radians([tilt_deg])
    for _ in range(4):
        tilt_rad -= policy.turn_rad(tilt_rad)

    assert abs(np.degrees(tilt_rad)) <= 0.5


@pytest.fixture(scope="module")
def policy():
    return learn_policy(seed=0)[0]


def test_an_image_folder_is_scored_from_the_command_line(home, tmp_path):
    table = simulated_examples("balance", seed=1, share=0.05).with_row_index()
    for index, jpeg in table.select("index", "jpeg").rows():
        (tmp_path / f"{index}.jpg").write_bytes(jpeg)
    labels = table.select(file=pl.format("{}.jpg", "index"), tilt_deg=pl.col("tilt_rad").degrees())
    labels.write_csv(tmp_path / "labels.csv")

    scores = run_json("evaluate", "balance", "--on", tmp_path, "--predictions", tmp_path / "out.parquet")
    both = labels.join(pl.read_parquet(tmp_path / "out.parquet"), on="file")
    assert scores["tilt_error_deg"] == pytest.approx((both["tilt_deg"] - both["tilt_deg_right"]).abs().mean())
    assert scores["error"] < 0.15 < scores["naive_error"]


@pytest.mark.parametrize("variant", ["default", "paper"])
@pytest.mark.parametrize("model", MODELS)
def test_every_tensor_of_a_loss_follows_the_training_device(monkeypatch, model, variant):
    """Torch's data-less device stands in for a GPU, since it too refuses to be mixed with the CPU's tensors."""
    descent, losses = fitting._descent, []

    @contextmanager
    def checked(network, loss, training, validation, batch, device):
        weights = {name: tensor.clone() for name, tensor in network.state_dict().items()}
        with monkeypatch.context() as patch, torch.device("meta"):
            patch.setattr(torch.Tensor, "numpy", lambda tensor, force: np.zeros(tensor.shape))
            network.train().to("meta")
            losses.append(loss(*(tensor[:8].to("meta") for tensor in training)))
        network.to_empty(device="cpu").load_state_dict(weights)
        with descent(network, loss, training, validation, batch, device) as descend:
            yield descend

    monkeypatch.setattr(fitting, "_descent", checked)
    table, quick = simulated_examples(model, seed=1, share=0.04), fitting.Run(0, 0.001, lambda _: None, "cpu")
    if variant == "paper":
        paper = importlib.import_module(f"cobotstream.models.{model}.paper_training")
        paper.train(table, quick, next(iter(paper.DESIGNS)))
    else:
        importlib.import_module(f"cobotstream.models.{model}.training").train(table, quick)

    assert {loss.device.type for loss in losses} == {"meta"}


def test_a_damaged_version_is_refused(home):
    with (home.models / "reach" / "starter" / "network.onnx").open("ab") as network:
        network.write(b"\0")
    with pytest.raises(CellError, match="is damaged"):
        load_predictor(home, "reach")


def test_commands_say_what_is_missing(empty_home, tmp_path):
    short = tmp_path / "short.csv"
    short.write_text("time_s,hand_x,hand_y,hand_z,slot\n0,0,0,0,a\n1,1,0,0,a\n")

    assert "Run `cobotstream train reach`" in run("evaluate", "reach", "--on", short, status=1).stderr
    assert "too little data" in run("train", "reach", "--from", short, status=1).stderr
    assert "needs skeleton columns" in run("train", "motion", "--from", short, status=1).stderr
    assert "no joints samples" in run("train", "dynamics", status=1).stderr
    assert not empty_home.models.exists()


def test_onnx_runtime_keeps_no_telemetry(starters, tmp_path):
    script = (
        "import sys; from cobotstream.models.catalog import load_predictor; from cobotstream.storage.home import Home;"
        "load_predictor(Home.at(sys.argv[1]), 'reach')"
    )
    subprocess.run([sys.executable, "-c", script, starters.path], env={"HOME": str(tmp_path)}, check=True)

    assert list(tmp_path.rglob("*onnxruntime*")) == []
