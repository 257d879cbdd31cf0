"""from_pretrained equals transformers' own, bit for bit, for the first worker and the next.

Each architecture is loaded in one dtype. With --architectures=listed it is loaded in all three, and
--architectures=all tries every one that transformers can build.
"""

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from models import ARCHITECTURES, assert_same, is_shared, tiny  # noqa: E402

from gpumemd.torch import from_pretrained  # noqa: E402

pytestmark = pytest.mark.gpumemd(backend="cpu", allow_leaks=True)

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
LISTED = {
    "text": """albert bart bert bloom cohere deberta-v2 distilbert electra falcon gemma gemma2
        gemma3_text gpt2 gpt_bigcode gpt_neox gptj granite llama mamba marian mistral modernbert mpt
        mt5 olmo2 opt phi phi3 qwen2 qwen3 roberta rwkv stablelm starcoder2 t5 xlm-roberta""",
    "mixture of experts": """deepseek_v3 glm4_moe gpt_oss granitemoe mixtral olmoe phimoe qwen2_moe
        qwen3_moe""",
    "vision": "beit convnext deit dinov2 mobilenet_v2 regnet resnet segformer swin vit",
    "audio": "data2vec-audio hubert wav2vec2 wavlm whisper",
    "multimodal": "clip gemma3 idefics3 llava paligemma qwen3_vl siglip",
}
NAMES = " ".join(LISTED.values()).split()


def pytest_generate_tests(metafunc):
    which = metafunc.config.getoption("architectures", "quick")
    cases = [
        (name, DTYPES if which != "quick" else [DTYPES[number % 3]])
        for number, name in enumerate(ARCHITECTURES if which == "all" else NAMES)
    ]
    metafunc.parametrize(("architecture", "dtypes"), cases, ids=[name for name, _ in cases])


def test_it_equals_the_framework(client, tmp_path, architecture, dtypes):
    is_listed = architecture in NAMES
    try:
        original = tiny(architecture)
        original.to(torch.float16).save_pretrained(tmp_path)
        cls = type(original)
        cls.from_pretrained(tmp_path)
    except Exception as error:
        if is_listed:
            raise
        pytest.skip(f"transformers cannot build, save and load a small one: {error!r:.100}")
    for dtype in dtypes:
        workers = []
        for _ in range(2):
            torch.manual_seed(0)  # For what a checkpoint lacks.
            ours = from_pretrained(tmp_path, client=client, dtype=dtype, output_loading_info=True)
            torch.manual_seed(0)
            theirs = cls.from_pretrained(tmp_path, dtype=dtype, output_loading_info=True)
            assert ours[1] == theirs[1]
            own = [name for name, each in ours[0].named_parameters() if not is_shared(each)]
            unsaved = getattr(cls, "_keys_to_ignore_on_save", None) or ()
            assert set(own) <= {*unsaved, *ours[1]["missing_keys"]} or not is_listed
            assert_same(ours[0], theirs[0], must_run=is_listed)
            workers.append((ours, client.list(), client.usage().used_bytes))
        (_, bundles, used), (_, later_bundles, later_used) = workers
        assert later_bundles == bundles
        assert later_used <= used
        [bundle] = client.list()
        client.unpublish(bundle.name)
