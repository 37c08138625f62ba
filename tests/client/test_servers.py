"""The client with several servers, and with ones that die, are busy, reload, or want TLS and a header."""

import asyncio
import contextlib
import json
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count, takewhile

import pytest
import tritonclient.grpc as triton
from google.protobuf import text_format
from PIL import Image
from tritonclient.grpc import model_config_pb2

from matchserve import AsyncClient, Client, InputError, MatchserveError, ServerUnavailable, Tls
from matchserve.photo_sets.output.store import ResultStore
from matchserve.transport import addresses, retries
from matchserve.transport.connection import Connection
from matchserve.transport.failures import Cause, FailedCall
from matchserve.transport.retries import Deadline
from matchserve_cli.serving import HEADERS_VARIABLE, ROLES_FOR_SETS
from matchserve_server.launch import endpoints
from matchserve_server.launch.server import running_server
from support.certificates import self_signed
from support.counting import requests_to
from support.in_process import matchserve_here
from support.running import all_at_once
from support.serving import triton_at

FOR_SETS = [role.model_name("sift") for role in ROLES_FOR_SETS]
HEADER, SECRET = "triton-grpc-protocol-token", "open sesame"


@pytest.fixture(scope="module")
def folder(tmp_path_factory, greys):
    photos = tmp_path_factory.mktemp("photos")
    for index in range(24):
        crop = greys[index % 2][100 + 3 * index :, 200 + 5 * index :][:120, :160]
        Image.fromarray(crop).save(photos / f"{index}.png")
    return photos


def pairs(folder, out, url, *options):
    return matchserve_here("pairs", folder, "--model", "sift", "--out", out, "--url", url, *options)


def own_port(**options):
    return endpoints.Endpoints(endpoints.LOOPBACK, endpoints.free_port(), None, None, **options)


@pytest.fixture
def refusals(monkeypatch):
    """The cause of each request that failed, whether or not it was tried again."""
    causes, pause_after = [], retries.Retries.pause_after

    def noting(self, failure, **known):
        causes.append(failure.cause)
        return pause_after(self, failure, **known)

    monkeypatch.setattr(retries.Retries, "pause_after", noting)
    return causes


def test_killing_one_of_two_servers_loses_no_pair(url, repository, folder, tmp_path, monkeypatch, refusals):
    def files(name):
        return {path.name: path.read_bytes() for path in (tmp_path / name).glob("[!.]*")}

    options = "--exhaustive", "--max-keypoints", 64
    assert pairs(folder, tmp_path / "alone", url, *options).returncode == 0
    place, stored, add_matches, matched = own_port(), count(1), ResultStore.add_matches, []

    with running_server(repository, place, only=FOR_SETS) as victim, Client(victim.url, reconnect_seconds=0.2) as brief:
        patient = Client(victim.url, reconnect_seconds=300)
        assert patient.identify() == brief.identify()
        process = triton_at(victim.url)

        def add_and_kill(*arguments):
            add_matches(*arguments)
            if next(stored) == 80:
                matched.append(requests_to(victim.url, "sift_matcher"))
                # Stopped first, so that it certainly dies with requests in hand.
                process.suspend()
                threading.Timer(0.3, process.kill).start()

        monkeypatch.setattr(ResultStore, "add_matches", add_and_kill)
        result = pairs(folder, tmp_path / "together", f"{url},{victim.url}", *options)
        assert result.returncode == 0, result.stderr
        assert files("together") == files("alone")
        assert len(files("alone")) == 276 + 2
        assert matched[0] > 0
        assert Cause.LOST in refusals
        with pytest.raises(ServerUnavailable, match="cannot reach"):
            brief.identify()

    with patient, ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(patient.extract, folder / "0.png", "sift")
        with running_server(repository, place, only=["sift_extract"]):
            assert len(waiting.result()) > 50
        # Closing ends a wait.
        waiting = pool.submit(patient.extract, folder / "0.png", "sift")
        patient.close()
        with pytest.raises(MatchserveError, match="closed"):
            waiting.result()


@pytest.fixture(scope="module")
def spare_models(tmp_path_factory):
    return tmp_path_factory.mktemp("spare")


@pytest.fixture(scope="module")
def spare(spare_models, repository):
    """A server whose queues hold one request, and whose models may be unloaded."""
    models = spare_models
    for name in *FOR_SETS, "sift~direct":
        path = shutil.copytree(repository / name, models / name) / "config.pbtxt"
        config = text_format.Parse(path.read_text(), model_config_pb2.ModelConfig())
        if config.backend:
            config.dynamic_batching.default_queue_policy.max_queue_size = 1
        path.write_text(text_format.MessageToString(config))
    options = ["--model-control-mode=explicit", "--load-model=*"]
    with running_server(models, extra_options=options) as server:
        yield server.url


def test_a_busy_server_is_tried_again_until_the_deadline(spare, small, refusals):
    with Client(spare) as client:
        features = client.extract(small[0])
        for call in partial(client.extract, small[0]), partial(client.match_features, features, features):
            refusals.clear()
            assert {len(result) for result in all_at_once([call] * 12)} == {len(call())}
            assert set(refusals) == {Cause.BUSY}
        hurried = all_at_once([partial(client.extract, small[0], resize=1000, timeout=0.1)] * 12)
    assert any(getattr(error, "code", None) == "busy" and "was busy for 0.1 s" in str(error) for error in hurried)


def test_a_model_that_has_answered_is_waited_for_while_it_reloads(spare, small, refusals):
    with Client(spare, reconnect_seconds=300) as client, triton.InferenceServerClient(spare) as control:
        expected = len(client.extract(small[0], "sift"))
        control.unload_model("sift~direct")
        with Client(spare) as newcomer, pytest.raises(InputError, match="has not loaded sift_extract"):
            newcomer.extract(small[0], "sift")
        refusals.clear()
        with ThreadPoolExecutor(1) as pool:
            waiting = pool.submit(client.extract, small[0], "sift")
            control.load_model("sift~direct")
            assert len(waiting.result()) == expected
    assert refusals


def set_fingerprint(url, models, fingerprint):
    """In the steps that put it on an answer."""
    with triton.InferenceServerClient(url) as control:
        for model in "sift~direct", "sift_unpad":
            path = models / model / "1/manifest.json"
            path.write_text(json.dumps(json.loads(path.read_text()) | {"fingerprint": fingerprint}))
            control.load_model(model)


def test_nothing_is_kept_from_servers_with_different_builds(url, spare, spare_models, folder, tmp_path):
    set_fingerprint(spare, spare_models, "another")
    (tmp_path / "list").write_text("0.png 1.png\n1.png 2.png\n2.png 3.png")
    run = partial(pairs, folder, tmp_path / "out")
    # A single question would reach the same server twice about every other time.
    for _ in range(8):
        stopped = run(f"{url},{spare}", "--pairs", tmp_path / "list")
        assert stopped.returncode == 1
        assert "sift was rebuilt or upgraded during this run, or differs between the servers" in stopped.stderr
    for one in url, spare:
        assert "in 3 pairs of 4 photos\nsift" in run(one, "--pairs", tmp_path / "list").stdout


def test_a_rebuilt_model_neither_inherits_results_nor_adds_to_the_old_ones(
    spare, spare_models, folder, tmp_path, monkeypatch
):
    install = partial(set_fingerprint, spare, spare_models)
    (tmp_path / "list").write_text("0.png 1.png\n1.png 2.png")
    run = partial(pairs, folder, tmp_path / "out", spare, "--pairs", tmp_path / "list")
    install("old")
    with monkeypatch.context() as patch:
        match_many = Client.match_many
        patch.setattr(Client, "match_many", lambda *given, **options: install("new") or match_many(*given, **options))
        stopped = run()
    assert stopped.returncode == 1
    assert "sift was rebuilt or upgraded during this run" in stopped.stderr
    assert "in 2 pairs of 3 photos\nsift" in run().stdout
    install("old")
    assert "3 photos and 0 pairs were done by an earlier run" in run().stdout


@pytest.mark.parametrize(
    ("status", "message", "answered", "tries"),
    [
        ("UNAVAILABLE", "failed to connect to all addresses; last error: Socket closed", False, 1),
        ("UNAVAILABLE", "failed to connect to all addresses; last error: Socket closed", True, 50),
        ("UNAVAILABLE", "Server is stopping, scheduler for model has stopped accepting new", True, 50),
        ("UNAVAILABLE", "Server is stopping, scheduler for model has stopped", False, 50),
        ("UNAVAILABLE", 'the server is stopping\n{"matchserve": {"code": "stopping"}}', False, 50),
        ("UNAVAILABLE", "Socket closed", False, retries.MOST_LOSSES),
        ("UNAVAILABLE", "Request for unknown model: 'sif' is not found", True, 1),
        ("UNAVAILABLE", "This protocol is restricted, expecting header 'token'", True, 1),
        ("INVALID_ARGUMENT", "unknown request parameter 'Socket closed, Exceeds maximum queue size'", True, 1),
        ("INTERNAL", "MemoryError(); the server's log has the traceback", True, 1),
        ("DEADLINE_EXCEEDED", "Deadline Exceeded", True, 1),
    ],
)
def test_only_what_may_pass_is_tried_again(status, message, answered, tries):
    policy = retries.Retries(Deadline(600), 600)
    failure = FailedCall(status, message)
    every = (policy.pause_after(failure, server_answered=answered, model_answered=answered) for _ in range(49))
    pauses = list(takewhile(bool, every))
    assert len(pauses) + 1 == tries
    assert pauses[:6] == sorted(pauses[:6])
    assert all(pause <= retries.LONGEST_PAUSE for pause in pauses)


def test_a_list_may_mix_names_and_families_and_hold_a_dead_server(url, spare):
    port = url.partition(":")[2]
    assert addresses.target(addresses.parse(f"[::1]:{port}, {port}")) == f"ipv6:[::1]:{port},[::ffff:127.0.0.1]:{port}"
    with contextlib.closing(Connection([f"[::1]:{endpoints.free_port()}", port, spare])) as connection:
        sizes = {len(connection.ask("RepositoryIndex", Deadline(60)).models) for _ in range(50)}
    assert len(sizes) == 2
    with pytest.raises(ServerUnavailable, match=r"cannot look up no\.\.name"):
        Client([url, "no..name"])


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    """Self-signed certificates and their keys."""
    files = tmp_path_factory.mktemp("tls")
    for name in "localhost", "caller":
        self_signed(files, name, f"DNS:{name}")
    return files


@pytest.fixture(scope="module")
def secure(repository, pem):
    """The ports of two servers with TLS. The second also wants the caller's certificate and a header."""
    identity = pem / "localhost.crt", pem / "localhost.key"
    places = (
        own_port(tls=endpoints.ServerTls(*identity)),
        own_port(tls=endpoints.ServerTls(*identity, pem / "caller.crt")),
    )
    guard = [f"--grpc-restricted-protocol=inference:token={SECRET}"]
    with (
        running_server(repository, places[0], only=["sift"]),
        running_server(repository, places[1], only=["sift"], extra_options=guard),
    ):
        yield [place.grpc_port for place in places]


def test_tls_and_headers_in_the_clients(url, secure, pem, small):
    def outcome(address, **options):
        with Client(address, **options) as client:
            (result,) = all_at_once([partial(client.match, *small, "sift", resize=100)])
        return str(result)

    open_one, strict = (f"localhost:{port}" for port in secure)
    ca = pem / "localhost.crt"
    mutual, headers = Tls(ca=ca, cert=pem / "caller.crt", key=pem / "caller.key"), {HEADER.upper(): SECRET}
    expected = outcome(open_one, tls=Tls(ca=ca))
    assert expected.startswith("<Matches")
    assert outcome(f"127.0.0.1:{secure[0]}", tls=Tls(ca=ca, server_name="localhost")) == expected
    assert "If it uses TLS, add --tls" in outcome(open_one)
    assert "--tls-ca" in outcome(open_one, tls=True)
    assert "--tls-server-name" in outcome(f"127.0.0.1:{secure[0]}", tls=Tls(ca=ca))
    assert "wants a certificate of yours" in outcome(strict, tls=Tls(ca=ca), headers=headers)
    assert re.search("it has no TLS|check that it uses TLS", outcome(url, tls=True))
    assert "give the header that it expects" in outcome(strict, tls=mutual, headers={HEADER: "wrong"})

    async def on_both():
        async with AsyncClient([open_one, strict], tls=mutual, headers=headers) as client:
            return [str(await client.match(*small, "sift", resize=100)) for _ in range(8)]

    assert set(asyncio.run(on_both())) == {expected}


def test_tls_and_headers_in_a_command(secure, pem, folder, tmp_path, monkeypatch):
    match = partial(matchserve_here, "match", folder / "0.png", folder / "2.png", "--url", secure[1], cwd=pem)
    tls = "--tls-ca=localhost.crt", "--tls-cert=caller.crt", "--tls-key=caller.key"
    (tmp_path / "headers").write_text(f"# For the survey\r\nTeam: maps\r\n\r\n{HEADER}:  {SECRET} \r\n", "utf-16")
    assert match(*tls).returncode == 1
    assert match(*tls, f"--header=@{tmp_path}/headers").returncode == 0
    monkeypatch.setenv(HEADERS_VARIABLE, f"team: maps\n{HEADER}: {SECRET}")
    assert match(*tls).returncode == 0
    assert match(*tls, "--header", f"{HEADER}: wrong").returncode == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--tls-ca=gone"], "cannot read gone"),
        (["--tls-ca=caller.key"], "holds no PEM certificate"),
        (["--tls-key=caller.key"], "has no certificate"),
        (["--tls-cert=caller.crt", "--tls-key=localhost.key"], "are not a certificate and its key"),
        (["--header", SECRET], "line 1 of --header is not a header"),
        (["--header", f"token: {SECRET}é"], "one line of ASCII"),
        (["--header", f"grpc-timeout: {SECRET}"], "header 1 has a name"),
        (["--header=@gone"], "cannot read gone"),
    ],
)
def test_a_bad_file_or_header_is_named_and_no_secret_is_shown(url, pem, folder, options, message):
    result = matchserve_here("match", folder / "0.png", folder / "1.png", "--url", url, *options, cwd=pem)
    assert result.returncode == 2
    assert message in result.stderr
    assert SECRET not in result.stderr


def test_a_private_server_takes_no_tls(folder, tmp_path):
    result = matchserve_here("match", folder / "0.png", folder / "1.png", "--tls", cwd=tmp_path)
    assert (result.returncode, result.stderr) == (
        2,
        "matchserve: --tls is for a running server; add --url, or leave it out\n",
    )
