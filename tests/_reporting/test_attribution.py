"""The attribution client, against a local server."""

import http.server
import json
import time
import urllib.parse

import pytest
import torch.distributed as dist

from tests.harness import free_port, throw, until


def serve(me, port, answers):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            me.log("post", path=self.path, body=body)
            self.reply(b"{}")

        def do_GET(self):
            me.log("get", query=urllib.parse.parse_qs(self.path.partition("?")[2]))
            answer = answers.pop(0) if answers[1:] else answers[0]
            time.sleep(3600 * (answer == "slow"))
            self.reply(answer if isinstance(answer, bytes) else json.dumps(answer).encode())

        def reply(self, body):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(body)

    server = http.server.ThreadingHTTPServer(("127.0.0.1", port), Handler)
    me.log("serving")
    server.serve_forever()


@pytest.fixture
def attributed(jobs):
    def start(answers, **options):
        port, service = free_port(), jobs.new(1)
        if answers:
            service.start(0, lambda me: serve(me, port, answers))
            service.await_event("serving")

        def train(me, call):
            me.up(call)
            me.strike(call, throw)
            dist.barrier()
            me.await_event("over")

        options |= {"attribution_endpoint": f"127.0.0.1:{port}/", "log_file": "/logs/a job&.log"}
        options |= {"attribution_export_url": f"http://127.0.0.1:{port}/export"}
        env = {"SLURM_JOB_ID": "77", "SLURM_JOB_USER": "ada", "no_proxy": "127.0.0.1"}
        return jobs.wrap(train, 2, env, **options), service

    return start


def verdict(action):
    return {"status": "completed", "recommendation": {"action": action, "reason": "NaN\n\x1b[2J"}}


def test_stop_is_logged_and_exported(attributed):
    job, service = attributed([{"status": "pending"}, b"<html>", verdict("STOP")])
    until(lambda: "recommends STOP: NaN\\n\\x1b[2J. The job goes on" in job.output(0))
    job.log("over")
    assert job.wait().completed([0, 1])
    ask = {"log_path": "/logs/a job&.log", "user": "ada", "job_id": "77"}
    posts = [(event["path"], event["body"]) for event in service.events("post")]
    assert posts == [("/logs", ask | {"analysis_intent": "terminal"}), ("/export", verdict("STOP"))]
    query = {"log_path": [ask["log_path"]], "wait": ["false"]}
    assert [event["query"] for event in service.events("get")] == [query] * 3


def test_stop_ends_the_job_with_code_93(attributed):
    job, _ = attributed([verdict("STOP")], attribution_stop_action="no-restart")
    assert job.wait().codes == {0: 93, 1: 93}


@pytest.mark.parametrize(
    "answer",
    [None, "slow", b"\xff[", b"[" * 10**5, [], {"status": "completed"}, verdict("RESTART")],
    ids=["absent", "slow", "garbled", "nested", "list", "no advice", "restart"],
)  # fmt: skip
def test_any_other_service_harms_nothing(attributed, answer):
    job, service = attributed(answer is not None and [answer], attribution_stop_action="no-restart")
    job.await_event("up", 2, iteration=1)
    if answer == "slow":
        service.await_event("get")
    else:
        until(lambda: "attribution failed" in job.output(0) or len(service.events("post")) == 2)
    job.log("over")
    assert job.wait().completed([0, 1])
