"""The cluster view."""

from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from tests.support import network
from tests.support.browser import check_view
from tests.support.models import write_folder
from tests.support.network import Lab, wait_for_stages


@pytest.mark.skipif(not network.is_available(), reason="needs iproute2 and network namespaces")
def test_two_nodes_on_one_address_are_drawn_with_their_link_and_one_is_seen_to_leave(page, tmp_path):
    with Lab(1) as lab:
        (host,) = lab.hosts
        host.serve(
            write_folder(tmp_path / "six", num_hidden_layers=6), "--min-nodes", 2, "--split", "pipeline", "--threads", 1
        )
        client = host.client()
        host.shoal("join", host.address, "--threads", 1)
        wait_for_stages(client, 2)

        def proxy_to_head(route):
            answer = client.get(urlsplit(route.request.url).path)
            route.fulfill(status=answer.status_code, headers=dict(answer.headers), body=answer.content)

        page.route("**/*", proxy_to_head)
        page.goto("http://127.0.0.1/#cluster")
        expect(page.locator(".dial > span")).to_have_text([f"{host.address} #1", f"{host.address} #2"])
        expect(page.locator(".node")).to_contain_text(["Layers 0", "5 of 6"])
        expect(page.locator("#drawing line.used")).to_have_count(1)
        expect(page.locator("#drawing .link")).to_contain_text("bit/s")
        expect(page.locator("#placement")).to_contain_text("pipeline")
        check_view(page, "cluster")
        host.process.terminate()
        expect(page.locator("#node-count")).to_have_text("1 node")
        expect(page.locator(".node")).to_contain_text(["Layers 0\N{EN DASH}5 of 6", "#2gone"])
        expect(page.locator(".dial strong").first).to_have_text("100%")
        page.close()
