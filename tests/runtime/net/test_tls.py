"""With Ray's TLS, all that we send is encrypted with its certificates."""

import numpy as np
import pytest

from sharded.runtime.backend import DeviceLostError
from sharded.runtime.backends.ray.session import RaySession
from sharded.runtime.net import liveness
from tests.runtime.drivers import plain_environment, succeed
from tests.runtime.net.wires import Relay, certificates, start, wire


@pytest.fixture
def use(monkeypatch):
    monkeypatch.setattr(liveness, "QUIET_SECONDS", 100)
    return lambda variables: [monkeypatch.setenv(*each) for each in variables.items()]


@pytest.mark.parametrize("as_dns", [False, True])
def test_arrays_cross_encrypted_and_outlast_a_cut(tmp_path, use, as_dns):
    use(certificates(tmp_path, as_dns=as_dns))
    caller, owner = start(0), start(1)
    relay = Relay(owner.peers.address)
    wire([caller], [caller.peers.address, relay.address])
    relay.cuts, relay.cut_after = 2, 500_000
    for array in np.arange(3), np.arange(2e6).reshape(1000, -1)[:, ::2], np.arange(4097.0):
        np.testing.assert_array_equal(caller.ask(1, "echo", array), array)
    assert not relay.cuts and not any(b"echo" in stream for stream in relay.streams)


def test_each_end_checks_the_others_certificate(tmp_path, use):
    use(ours := certificates(tmp_path / "ours"))
    member = start(0)
    use(certificates(tmp_path / "other", trusts=ours))
    outsider = start(1)
    use(certificates(tmp_path / "misnamed", name="127.0.0.2"))
    misnamed = start(2)
    wire([member, outsider, misnamed])
    with pytest.raises(DeviceLostError, match="its TLS certificate is not accepted"):
        member.ask(1, "release")
    with pytest.raises(DeviceLostError, match="it refused our TLS certificate"):
        outsider.ask(0, "release")
    with pytest.raises(DeviceLostError, match=r"it is for 127\.0\.0\.2, not for 127\.0\.0\.1"):
        misnamed.ask(2, "release")
    assert not any(each.released.is_set() for each in (member, outsider, misnamed))


def test_unusable_certificates_are_named_before_ray_starts(tmp_path, use):
    good, other = certificates(tmp_path / "good"), certificates(tmp_path / "other", name="127.0.0.2")
    for changes, words in [
        ({"RAY_TLS_SERVER_KEY": ""}, "RAY_TLS_SERVER_KEY is not set"),
        ({"RAY_TLS_CA_CERT": str(tmp_path / "none")}, "RAY_TLS_CA_CERT is .*none, which is missing"),
        ({"RAY_TLS_CA_CERT": __file__}, "holds no PEM certificate"),
        ({"RAY_TLS_SERVER_KEY": other["RAY_TLS_SERVER_KEY"]}, "certificate and its key"),
        ({"RAY_TLS_CA_CERT": other["RAY_TLS_CA_CERT"]}, "must be signed by RAY_TLS_CA_CERT"),
        (other, r"not for 127\.0\.0\.1"),
    ]:
        use(good | changes)
        with pytest.raises(ConnectionError, match=words):
            RaySession("local", 1)


def test_a_session_on_ray_works_and_sends_no_plain_bytes(tmp_path):
    program = f"""
        import dataclasses, logging, time
        import numpy as np, ray
        import sharded as sh
        from sharded.runtime import session
        from sharded.runtime.backends.ray.session import _reachable_head
        from sharded.runtime.net import liveness
        from tests.runtime.net.wires import Relay

        logging.getLogger("sharded").setLevel(logging.ERROR)
        sh.init(2)
        backend, relays = session.current().dispatcher.backend, []
        with session.current().dispatcher.lock:
            for actor in backend._actors:
                relays.append(Relay(actor.endpoint.address))
                actor.endpoint = dataclasses.replace(actor.endpoint, address=relays[-1].address)
                actor.compute.close(), actor.beside.close()
            backend._announce_devices(backend._actors)

        value = np.full((512, 512), np.frombuffer(b"a secret", np.int64)[0])
        x = sh.device_put(value, sh.NamedSharding(sh.make_mesh((2,), ("i",)), sh.P("i")))
        assert (np.asarray(x | x.T) == value).all()
        streams = [bytes(stream) for relay in relays for stream in relay.streams]
        assert sum(map(len, streams)) > 2.5 * value.nbytes  # up, between the devices, and down
        for stream in streams:
            assert b"a secret" not in stream and b"numpy" not in stream
            while stream:  # nothing but records of TLS
                assert stream[0] in (20, 22, 23) and stream[1] == 3
                stream = stream[5 + int.from_bytes(stream[3:5]) :]

        def slow_on_one(block):
            time.sleep(1.6 * (os.getpid() == slow))
            return block

        slow = backend.devices[0].pid  # the driver and the other device both probe it
        y = sh.map_blocks(slow_on_one, x, dtype=x.dtype)
        assert (np.asarray(y | y.T) == value).all() and sh.stats().recoveries == 0
        os.kill(backend.devices[1].pid, signal.SIGKILL)
        assert (np.asarray(x & x.T) == value).all() and sh.stats().recoveries == 1

        head = ray.get_runtime_context().gcs_address
        assert _reachable_head(head) == head
        ours = dict(os.environ)
        for theirs, words in ({certificates(tmp_path / "other")}, "not accepted"), (dict(RAY_USE_TLS="0"), "uses TLS"):
            os.environ.update(theirs)
            with pytest.raises(ConnectionError, match=words):
                _reachable_head(head)
        os.environ.update(ours)
    """
    environment = plain_environment(SHARDED_DIRECT_COPIES="0", **certificates(tmp_path / "ours"))
    succeed(program, quietly=False, env=environment)  # with TLS, Ray's gRPC complains at exit
