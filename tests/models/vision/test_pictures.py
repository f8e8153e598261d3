import threading
from functools import cache
from http.server import BaseHTTPRequestHandler, HTTPServer

import anthropic
import numpy as np
import ollama
import pytest
from PIL import Image

import shoal
from shoal.text.picture import decode
from tests.support.expected import FAMILIES
from tests.support.models import SMOLVLM
from tests.support.pictures import as_base64, draw, encoded, question
from tests.support.serving import serving
from tests.support.tiny_models.families import write_llava

SCORED = shoal.Sampling(max_tokens=4, temperature=0, logprobs=True, ignore_eos=True)


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    return write_llava(tmp_path_factory.mktemp("models") / "llava")


@pytest.fixture(scope="module")
def served(llava):
    with serving(llava) as served:
        yield served


def ask(served, *images):
    return served.post("/v1/chat/completions", messages=question("Well?", *images), max_tokens=8, seed=0, logprobs=True)


def test_smolvlm_gives_transformers_greedy_answers():
    cases = FAMILIES["smolvlm"]
    chats = [question(case["text"], *map(draw, case["pictures"]), detail=case["detail"]) for case in cases]
    with shoal.Engine(SMOLVLM, quant="none") as engine:
        results = engine.generate(chats, shoal.Sampling(max_tokens=20, temperature=0))
    assert [(r.usage.prompt_tokens, r.tokens) for r in results] == [(c["prompt_tokens"], c["tokens"]) for c in cases]


@pytest.mark.parametrize("tower", ["clip", "siglip"])
def test_llava_gives_transformers_logprobs_with_two_pictures(tower, tmp_path):
    with shoal.Engine(write_llava(tmp_path, tower), quant="none") as engine:
        chat = question("Well?", draw("page"), draw("squares"))
        result = engine.chat(chat, shoal.Sampling(max_tokens=0, prompt_logprobs=True))
    np.testing.assert_allclose([each.logprob for each in result.prompt_logprobs], FAMILIES[f"llava {tower}"], atol=0.01)


def test_different_pictures_never_share_an_answer_and_the_same_one_shares_its_pages(llava):
    chats = [question("Well?", *[draw("page")] * 8, draw(name)) for name in ("circle", "squares", "circle")]
    with shoal.Engine(llava) as engine:
        together = engine.generate(chats, SCORED)
    with shoal.Engine(llava, threads=1, parallel=1) as engine:
        alone = engine.generate(chats[1], SCORED)[0]
    assert together[0].logprobs == together[2].logprobs != together[1].logprobs == alone.logprobs
    assert [result.usage.cached_tokens for result in together] == [0, 288, 336]


def test_streams_flow_between_the_towers_layers(llava, steps):
    with shoal.Engine(llava, drafts=False) as engine:
        steps.hold()
        stream = engine.stream("a", shoal.Sampling(ignore_eos=True))
        looking = engine.stream(question("Well?", draw("page"), draw("circle")), SCORED)
        steps.resume()
        assert list(looking)
        stream.close()
    order = "".join("T" if spans[0].readout is None else "s" for spans in steps.seen)
    assert (order.count("T"), "TT" in order) == (4, False)


def test_every_dialect_carries_the_same_picture(served):
    data, options = as_base64(draw("page")), {"temperature": 0}
    reply = served.openai.chat.completions.create(
        model="default", messages=question("Well?", draw("page")), max_tokens=8, **options
    )
    text, tokens = reply.choices[0].message.content, reply.usage.prompt_tokens
    parts = [
        {"type": "input_image", "image_url": f"data:image/png;base64,{data}"},
        {"type": "input_text", "text": "Well?"},
    ]
    response = served.openai.responses.create(
        model="default", input=[{"role": "user", "content": parts}], max_output_tokens=8, **options
    )
    assert (response.output_text, response.usage.input_tokens) == (text, tokens)
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
    chat = {"model": "default", "messages": [{"role": "user", "content": [image, {"type": "text", "text": "Well?"}]}]}
    with anthropic.Anthropic(base_url=served.url, api_key="none") as client:
        assert client.messages.create(**chat, max_tokens=8, extra_body=options).content[0].text == text
        assert client.messages.count_tokens(**chat).input_tokens == tokens
    client, options = ollama.Client(served.url), options | {"num_predict": 8}
    assert (
        client.chat(
            "default", [{"role": "user", "content": "Well?", "images": [data]}], options=options
        ).message.content
        == text
    )
    assert client.generate("default", "Well?", images=[data], options=options).response == text
    assert "vision" in client.show("default").capabilities


@cache
def _variants():
    image, exif = draw("page"), Image.Exif()
    exif[0x0112] = 6  # the viewer turns it clockwise
    clear = np.array(image.convert("RGBA"))
    clear[(clear == 255).all(axis=2)] = 0
    grey = image.convert("L")
    palette = image.quantize(4)
    return {
        "GIF": (encoded(palette, "GIF"), palette.convert("RGB")),
        "animated GIF": (encoded(palette, "GIF", save_all=True, append_images=[grey]), palette.convert("RGB")),
        "GIF with alpha": (encoded(Image.fromarray(clear), "GIF"), image),
        "AVIF": (encoded(image, "AVIF", quality=100, subsampling="4:4:4"), image),
        "BMP": (encoded(image, "BMP"), image),
        "WebP": (encoded(image, "WEBP", lossless=True), image),
        "turned JPEG": (encoded(image.rotate(90, expand=True), "JPEG", exif=exif, quality=95), image),
        "CMYK": (encoded(image.convert("CMYK"), "JPEG", quality=95), image),
        "alpha": (encoded(Image.fromarray(clear)), image),
        "palette with alpha": (encoded(Image.fromarray(clear).quantize(4)), image),
        "grey": (encoded(grey), grey.convert("RGB")),
        "16-bit grey": (encoded(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)), grey.convert("RGB")),
    }


@pytest.mark.parametrize("name", _variants())
def test_pictures_are_seen_as_a_viewer_shows_them(name):
    data, shown = _variants()[name]
    assert np.abs(np.asarray(decode(data), int) - np.asarray(shown)).mean() < 1


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (encoded(draw("page"))[:900], "is damaged"),
        (encoded(draw("page"), "JPEG")[:2000], "is damaged"),
        (encoded(draw("page"), "TIFF"), "not PNG, JPEG, WebP, GIF, AVIF or BMP"),
        (encoded(Image.new("1", (9000, 9000))), "64 million pixels"),
        (encoded(Image.new("1", (2, 9000))), "crop it"),
        ("data:image/png;base64,@@", "not valid base64"),
        ("http://127.0.0.1:9/a.png", "only data URLs"),
        ("file:///a.png", "only data URLs"),
    ],
    ids=range(8),
)
def test_a_picture_that_cannot_be_read_is_a_400_that_names_it(served, image, message):
    error = ask(served, image).json()["error"]
    assert (error["code"], error["param"]) == ("invalid_request", "messages[0].content[0]") and message in error[
        "message"
    ]


def test_a_text_model_refuses_pictures_and_a_stray_marker_is_plain_text(served, tiny_server):
    assert "reads no pictures" in ask(tiny_server, draw("page")).json()["error"]["message"]
    assert served.post("/v1/chat/completions", messages=question("<s>", draw("page")), max_tokens=1).is_success


def test_pictures_are_fetched_from_allowed_hosts_alone_even_through_a_redirect(llava):
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.server.server_port)
            self.send_response(302 if self.path == "/away" else 200)
            self.send_header("Location", f"http://127.0.0.1:{other.server_port}/")
            self.end_headers()
            self.wfile.write(encoded(draw("page")))

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as allowed, HTTPServer(("127.0.0.1", 0), Handler) as other:
        for server in (allowed, other):
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        host = f"127.0.0.1:{allowed.server_port}"
        with serving(llava, access={"allow_image_host": [host]}) as served:
            assert ask(served, f"http://{host}/").json()["choices"] == ask(served, draw("page")).json()["choices"]
            for url in (f"http://{host}/away", f"http://{host}@127.0.0.1:{other.server_port}/"):
                assert ask(served, url).status_code == 400
        allowed.shutdown(), other.shutdown()
    assert set(asked) == {allowed.server_port}
