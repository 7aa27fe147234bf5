"""Rows with images and video, from the file to the plan."""

import json
import re
import shutil

import datasets
import pyarrow
import pyarrow.parquet
import pytest

from paceline.protocol.errors import BadInput
from paceline.services.cli.summary import _prompt_lines
from paceline.services.data.offline_batches import offline_batch
from paceline.services.plan import data as data_plan
from paceline.services.plan.layout import make_layout
from paceline.services.plan.limits.cluster import Cluster
from paceline.services.plan.plan import make_plan
from paceline.workers.hf.vision.positions import sample_positions
from tests.services.jobs import offline_job, tiny_job
from tests.services.pictures import data_uri, movie, saved, shade

IMAGE = "<|vision_start|>" + "<|image_pad|>" * 4 + "<|vision_end|>"
TEXT = {"type": "text", "text": "What?"}


def user(*content):
    return [{"role": "user", "content": list(content)}]


@pytest.fixture
def plan(tiny, tmp_path):
    (tmp_path / "set").mkdir()
    for name, content in (
        ("a.png", saved(shade(40))),
        ("b.png", saved(shade(90, (128, 64)))),
        ("c.mp4", movie()),
    ):
        (tmp_path / "set" / name).write_bytes(content)

    def plan(*rows, source="set/rows.jsonl", model="qwen3_5", offline=None, data=None, **settings):
        if rows:
            (tmp_path / source).write_text("".join(json.dumps(row) + "\n" for row in rows))
        data = {"train": source, "eval": []} | (data or {})
        if offline:
            return make_plan(offline_job(tmp_path, tiny(model), offline, data=data, **settings))
        return make_plan(tiny_job(tmp_path, tiny(model), data=data, **settings))

    return plan


def seen(plan):
    """Returns each row's text, and the grey level of each of its visuals."""
    return [
        (
            plan.model.tokenizer.decode(prompt.ids),
            [int(visual.pixels.max()) for visual in plan.multimodal.visuals(prompt.media, prompt.where)],
        )
        for prompt in plan.train.prompts
    ]


def test_every_way_to_name_an_image_gives_the_same_row(plan, tmp_path):
    expected = (f"<s>u:{IMAGE}What?</s>a:", [40])
    rows = [
        {"prompt": [{"role": "user", "content": "<image>What?"}], "images": ["a.png"]},
        {"prompt": "<image>What?", "images": [{"image": (tmp_path / "set/a.png").as_uri()}]},
        {"prompt": "What?", "image": data_uri(shade(40))},
        {"prompt": user({"type": "image"}, TEXT), "images": ["a.png"]},
        {"prompt": user({"type": "image", "image": "a.png", "text": None}, TEXT)},
        {"prompt": user({"type": "image_url", "image_url": {"url": data_uri(shade(40))}}, TEXT)},
        {"Prompt": "<image>What?", "Image ": "a.png"},
        {"prompt": user({"type": "image"}, TEXT), "IMAGES": ["a.png"]},
        {"prompt": [{"role": "user", "content": "What?", "images": ["a.png"]}]},
        {"prompt": user({"image": "a.png"}, {"text": "What?"})},
        {"prompt": user({"image": "a.png", "text": "What?"})},
    ]
    assert seen(plan(*rows)) == [expected] * len(rows)
    assert seen(plan(*(row | {"completion": "x"} for row in rows), offline="sft")) == [expected] * len(rows)
    verl = {"prompt": rows[0]["prompt"], "images": [{"bytes": saved(shade(40)), "path": "gone.png"}]}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([verl]), tmp_path / "verl.parquet")
    datasets.Dataset.from_dict({"prompt": ["What?"], "image": [shade(40)]}).save_to_disk(tmp_path / "trl")
    for made in (plan(source="verl.parquet"), plan(source="trl")):
        assert seen(made) == [expected]
        assert made.train.prompts[0].row.columns == {}


@pytest.mark.parametrize("small_rows", [100, 1], ids=["small", "large"])
def test_images_videos_and_text_mix_in_their_markers_order(plan, monkeypatch, small_rows):
    monkeypatch.setattr(data_plan, "SMALL_ROWS", small_rows)
    both = {"prompt": "<image>,<video>,<image>", "images": ["b.png", "a.png"], "videos": ["c.mp4"]}
    frames = {"prompt": "<video>", "videos": [{"video": ["a.png"] * 4, "fps": 1}]}
    made = plan(both, {"prompt": "A <video> tag"}, frames, {**both, "images": ["a.png", "b.png"]})
    (text, levels), plain, (slow, _), _ = seen(made)
    assert levels == [90, pytest.approx(190, abs=4), 40]
    assert (text.count("<|image_pad|>"), text.count("<|video_pad|>")) == (12, 4)
    assert "<0.3 seconds>" in text
    assert "<2.5 seconds>" in slow
    assert plain == ("<s>A <video> tag", [])
    assert made.train.duplicates == 0
    assert made.longest_prompt >= len(made.train.prompts[0].ids)


def test_the_pixel_budget_scales_an_image_and_a_cap_never_cuts_one(plan):
    row = {"prompt": "?", "image": "b.png"}
    for model, token, counts in (("qwen3_5", "<|image_pad|>", [8, 2]), ("idefics3", "<image>", [12, 4])):
        plans = (plan(row, model=model, vision=vision) for vision in ({}, {"max_pixels": 64 * 32}))
        assert [seen(each)[0][0].count(token) for each in plans] == counts
    with pytest.raises(BadInput, match="line 1: the prompt has 17 tokens, and at most 12 fit"):
        plan(row, data={"max_prompt_tokens": 12})
    assert plan(row, {"prompt": "?"}, data={"max_prompt_tokens": 12, "overlong": "drop"}).train.dropped == 1


def test_an_image_in_a_later_turn_is_shown_and_not_trained(plan):
    texts = ["<image>", "x", "<image>", "y"]
    turns = [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(texts)]
    made = plan({"messages": turns, "images": ["a.png", "b.png"]}, offline="sft")
    (row,) = made.train.prompts
    batch = offline_batch([row], made.job.algorithm, 99, [made.multimodal.visuals(row.media, "")])
    assert made.model.tokenizer.decode(batch.tokens.ids[batch.tokens.loss_mask]) == "x</s>y</s>"
    assert [visual.tokens for visual in batch.visuals_by_group()[0]] == [4, 8]


@pytest.mark.parametrize(
    ("row", "settings", "message"),
    [
        ({"image": "gone.png"}, {}, "line 2: cannot use the image gone.png: there is no file"),
        ({"image": "c.mp4"}, {}, "line 2: cannot use the image c.mp4: it is none of"),
        ({"image": "http://127.0.0.1:9/a.png"}, {}, "line 2: .* set vision.allow_remote"),
        ({"prompt": user({"type": "image"})}, {}, "line 2, .* one of the row's 'images', and it has none"),
        ({"videos": [{"video": "c.mp4", "video_start": 1}]}, {}, "line 2: .* 'video_start' cannot be"),
        ({"video": ["a.png", "c.mp4"]}, {}, "line 2: .* given as frames: frame 2, c.mp4: it is none of"),
        ({"image": "s3://set/a.png"}, {}, "line 2: .* s3:// addresses are not fetched"),
        ({"image": "iVBO" * 5000}, {}, "line 2: .{,300} put 'data:;base64,' before it$"),
        ({"image": 7}, {}, "line 2: an entry for images is a path"),
        (
            {"prompt": "<image><image>", "image": "a.png"},
            {},
            "line 2: the text has 2 of <image>, and the row gives 1",
        ),
        ({"prompt": "<|image_pad|>"}, {}, "line 2: the row has 0 images and videos, and its text has 1"),
        ({"video": "c.mp4"}, {"model": "idefics3"}, "line 2: .* takes no video"),
        ({"prompt": "<image>", "image": "a.png"}, {"model": "llama"}, "line 2: .* the model reads only text"),
        ({}, {"model": "llama", "vision": {"fps": 1}}, "'vision' is set, but"),
    ],
)
def test_what_cannot_be_shown_is_refused_with_its_row(plan, row, settings, message):
    with pytest.raises(BadInput, match=message):
        plan({"prompt": "fine"}, {"prompt": "?"} | row, **settings)


def test_a_critic_must_see_as_the_policy_does(plan, tiny):
    row = {"prompt": "?", "image": "a.png"}
    assert plan(row, algorithm={"name": "ppo"}).others["critic"].pretrained.shape.vision_encoder
    with pytest.raises(BadInput, match="the critic must see images as 'model' does"):
        plan(row, algorithm={"name": "ppo"}, critic={"model": str(tiny("qwen2_5_vl"))})


def test_a_marker_whose_file_is_lost_does_not_train_as_text(plan, tmp_path):
    for lost in (None, "", []):
        with pytest.raises(BadInput, match="line 1: the text has <image>, and 'image' is empty"):
            plan({"prompt": "<image>What?", "image": lost})
        with pytest.raises(BadInput, match="line 1: the text has <image>, and 'image' is empty"):
            plan({"prompt": "<image>What?", "completion": "A cat.", "image": lost}, offline="sft")
    (tmp_path / "set/rows.csv").write_text("prompt,image\n<image>What?,a.png\n<image>Who?,\n")
    with pytest.raises(BadInput, match="line 3: the text has <image>"):
        plan(source="set/rows.csv")
    assert len(plan({"prompt": "What is HTML's <video>?", "images": []}).train.prompts) == 1


def test_beside_an_image_a_video_tag_is_text_unless_the_row_has_that_column(plan):
    row = {"prompt": "A <video> tag?", "image": "a.png"}
    assert seen(plan(row)) == [(f"<s>u:{IMAGE}A <video> tag?</s>a:", [40])]
    made = plan({"prompt": "<image>HTML?", "completion": "<video></video>", "image": "a.png"}, offline="sft")
    assert (
        made.model.tokenizer.decode(made.train.prompts[0].tokenized_examples[0].completions[0])
        == "<video></video></s>"
    )
    with pytest.raises(BadInput, match="the text has <video>, and 'videos' is empty"):
        plan(row | {"videos": []})


def test_equal_pixels_share_a_key_only_if_the_model_reads_them_alike(plan):
    rows = [{"image": "a.png"}, *({"video": {"video": ["a.png"] * 2, "fps": fps}} for fps in (1, 2, 2))]
    made = plan(*({"prompt": "?"} | row for row in rows), model="qwen2_5_vl")
    image, slow, fast, again = (made.multimodal.visuals(row.media, "")[0].key for row in made.train.prompts)
    assert len({image, slow, fast}) == 3
    assert fast == again


def test_a_video_3_pixels_high_is_not_taken_for_one_with_its_channels_first(plan):
    frame = data_uri(shade(40, (40, 3)))
    made = plan({"prompt": "<image><video>", "image": frame, "video": [frame] * 2}, model="qwen2_5_vl")
    assert [visual.grid for visual in made.multimodal.visuals(made.train.prompts[0].media, "")] == [
        (1, 1, 4)
    ] * 2


def test_a_video_that_vllm_would_misplace_is_refused_before_the_job_starts(plan):
    row, settings = {"prompt": "?", "video": "c.mp4"}, {"rollout": {"engine": "vllm"}}
    with pytest.raises(BadInput, match=r"line 1: .* set rollout\.engine: transformers"):
        plan(row, model="qwen2_5_vl", **settings)
    assert plan(row, **settings).train.prompts
    assert plan({"prompt": "?", "image": "a.png"}, model="qwen2_5_vl", **settings).train.prompts


@pytest.mark.parametrize(
    ("model", "files", "engine"),
    [
        ("qwen2_5_vl", {"video": "c.mp4"}, "transformers"),
        ("qwen2_5_vl", {"image": "a.png"}, "vllm"),
        ("qwen3_5", {"video": "c.mp4"}, "vllm"),
    ],
)
def test_left_to_choose_a_job_samples_such_a_video_with_transformers(plan, model, files, engine):
    made = plan({"prompt": "?"} | files, model=model, device="auto")
    assert make_layout(made.job, Cluster.of(1)).rollout_engine == engine
    assert any("other positions" in warning for warning in made.warnings) == (engine == "transformers")


def test_a_tables_cell_may_list_files(plan, tmp_path):
    cells = ['"[""a.png"", ""b.png""]"', "\"['b.png']\"", "[]"]
    (tmp_path / "set/rows.csv").write_text("Prompt,Images\n" + "".join(f"?,{cell}\n" for cell in cells))
    assert [levels for _, levels in seen(plan(source="set/rows.csv"))] == [[40, 90], [90], []]


def test_a_clip_of_any_length_keeps_its_frames_apart_in_time(plan, tmp_path):
    (tmp_path / "set/c.mp4").write_bytes(movie(19, 5))  # 7.6 frames to take
    for fps, times in ((2, 4), (4, 1)):
        made = plan({"prompt": "?", "video": "c.mp4"}, model="qwen2_5_vl", vision={"fps": fps})
        (row,) = made.train.prompts
        placed = sample_positions(
            made.multimodal.architecture, row.ids, made.multimodal.visuals(row.media, "")
        )
        assert len(set(placed.positions[0, placed.spans[0].places])) == times
        assert any("one position in time" in warning for warning in made.warnings) == (times == 1)


def test_a_small_image_that_becomes_many_tiles_is_warned_of(plan):
    def warned(image, **vision):
        made = plan({"prompt": "?", "image": image}, model="idefics3", vision=vision)
        return [warning for warning in made.warnings if "enlarges" in warning]

    assert "as many as 5, and each tile takes as long; vision.max_pixels: 4096" in warned("a.png")[0]
    assert not warned("a.png", max_pixels=4096) + warned("b.png")


def test_an_exports_pixel_budget_can_be_raised_again(plan, tiny, tmp_path):
    row, export = {"prompt": "?", "image": "b.png"}, shutil.copytree(tiny("idefics3"), tmp_path / "export")
    plan(row, model="idefics3", vision={"max_pixels": 64 * 64}).multimodal.processor.save_pretrained(export)
    for vision, placeholders in (({}, 4), ({"max_pixels": 128 * 128}, 12)):
        data = {"train": "set/rows.jsonl", "eval": []}
        ((text, _),) = seen(make_plan(tiny_job(tmp_path, export, data=data, vision=vision)))
        assert text.count("<image>") == placeholders


def test_a_drawn_row_of_a_large_set_reads_its_file_once_and_notices_another_size(plan, tmp_path, monkeypatch):
    monkeypatch.setattr(data_plan, "SMALL_ROWS", 1)
    made = plan({"prompt": "?", "image": "a.png"}, {"prompt": "?", "image": "b.png"})
    (tmp_path / "set/a.png").unlink()
    row = made.train.prompts[0]
    (tmp_path / "set/a.png").write_bytes(saved(shade(40, (128, 128))))
    with pytest.raises(BadInput, match=r"line 1: cannot use the image a\.png: it has changed in size"):
        made.multimodal.visuals(row.media, row.where)


PICTURED = {"prompt": "?", "image": "a.png"}


@pytest.mark.parametrize(
    ("rows", "settings", "warning"),
    [
        (
            [{"prompt": "<image>?", "image_path": "a.png"}],
            {},
            "line 1 have <image> in their text and no file",
        ),
        ([PICTURED, {"prompt": "?"}], {}, "plain text such as .*line 2 does not"),
        ([PICTURED, {"prompt": "?"}], {"data": {"chat": True}}, None),
        ([PICTURED | {"system": "Look."}], {"data": {"chat": False}}, "'system' is left out"),
        ([PICTURED | {"system": "Look.", "answer": "x"}], {"offline": "sft"}, None),
        ([PICTURED | {"system": "Look."}], {}, None),
        ([PICTURED], {"model": "llama"}, "reads only text, and will not see the files"),
        ([{"prompt": "?", "video": "A talk on rivers"}], {"model": "llama"}, None),
        ([{"prompt": "?"}], {"optimizer": {"weight_decay": 0.1}}, "only shrinks the vision encoder"),
        ([PICTURED], {"optimizer": {"weight_decay": 0.1}}, None),
        ([{"prompt": "?", "png": "a.png"}], {"data": {"columns": {"image": "png"}}}, None),
    ],
)
def test_what_a_model_would_not_see_draws_a_warning(plan, rows, settings, warning):
    warnings = plan(*rows, prompts_per_step=1, **settings).warnings
    assert len(warnings) == bool(warning)
    assert all(re.search(warning, each) for each in warnings)


def test_files_of_one_name_in_two_folders_are_no_leak(plan, tmp_path):
    (tmp_path / "a.png").write_bytes(saved(shade(7)))
    for name, leaks in (("a.png", False), (str(tmp_path / "a.png"), True)):
        (tmp_path / "held.jsonl").write_text(json.dumps(row := {"prompt": "?", "image": name}))
        warnings = plan(row, data={"eval": "held.jsonl"}).warnings
        assert any("data.train has them too" in warning for warning in warnings) == leaks


def test_lora_cannot_train_a_tower_that_is_to_rest(plan):
    settings = {"lora": {"train_in_full": ["model.visual.merger"]}}
    assert plan(PICTURED, **settings).lora.train_in_full == ["model.visual.merger"]
    with pytest.raises(BadInput, match=r"train_tower is false, but .* trains model\.visual\.merger"):
        plan(PICTURED, vision={"train_tower": False}, **settings)


def test_the_summary_counts_a_pictures_placeholders(plan):
    made = plan({"prompt": "What?", "image": "a.png"})
    shown = "<s>u:<|vision_start|>[4 x <|image_pad|>]<|vision_end|>What?</s>a:"
    assert dict(_prompt_lines(made))["first prompt"] == shown
