"""What gpumemctl tells of the keeper."""

from control import Control, table
from programs import Daemon, eventually, run


def test_an_absent_keeper_and_a_stranded_bundle_are_told_plainly(short_path):
    address = f"unix:{short_path}/s"
    ctl = Control(address)

    def start_keeper():
        return Daemon("--listen", short_path / "keeper", program="gpumemd-keeper")

    def start_daemon(devices):
        flags = [f"--listen={address}", f"--keeper={short_path}/keeper", f"--cpu-devices={devices}"]
        return Daemon("--backend=cpu", *flags)

    def warning_of(*arguments):
        result = run("gpumemctl", *ctl.flags, *arguments, input=b"1")
        assert result.returncode == 0
        return result.stderr.decode()

    with start_daemon(2) as daemon:
        with start_keeper():
            assert eventually(lambda: ctl.json("status")["usage"]["keeper"] == "attached")
            assert warning_of("put", "far", "-", "--device=cpu:1") == ""
            assert table(ctl("ls"), "NAME")[0]["KEPT"] == "yes"
        assert eventually(lambda: ctl.json("status")["usage"]["keeper"] == "away")
        for command in (["put", "x", "-"], ["move", "x", "cpu:1"], ["rm", "x"]):
            assert "the keeper is away" in warning_of(*command)
        ctl("put", "x", "-", input=b"")
        assert ctl.json("rm", "x")["keeper_updated"] is False
        assert table(ctl("show", "far"), "NAME")[0]["KEPT"] == "no"
        for command in ("status", "top"):
            assert b"away; 1 unkept bundle(s)" in ctl(command)
        assert b"Start gpumemd-keeper" in run("gpumemctl", *ctl.flags, "doctor").stdout

        with start_keeper():
            assert eventually(lambda: ctl.json("ls")[0]["kept"])
            assert daemon.stop() == 0
            with start_daemon(1):
                [stranded] = ctl.json("status")["usage"]["stranded_bundles"]
                assert stranded["cause"].encode() in ctl("status")
                assert table(ctl("status"), "STRANDED")[0]["STRANDED"] == "far"
                assert b'"far" of tenant "default" is stranded' in ctl("doctor")
                assert ctl.json("rm", "far") == {"name": "far", "keeper_updated": True}
                assert b"STRANDED" not in ctl("status")
