"""What a failed attempt has started does not keep the process from exiting."""

import subprocess
import sys

SCRIPT = """
import atexit, concurrent.futures, multiprocessing, queue, threading, time, inprocess

shared = concurrent.futures.ThreadPoolExecutor(1)
processes = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context('fork'))
atexit.register(print, "exit handlers ran")

def finish_late(text):
    time.sleep(3)
    print(text, flush=True)

@inprocess.Wrapper()
def train(call: inprocess.CallWrapper):
    if call.iteration:
        shared.submit(finish_late, "the pool finished")
        processes.submit(finish_late, "the pool finished")
        return
    processes.submit(int).result()
    shared.submit(int).result()
    threading.Thread(target=queue.Queue().get).start()
    concurrent.futures.ThreadPoolExecutor().submit(queue.Queue().get)
    (context := multiprocessing.get_context("fork")).Process(target=time.sleep, args=[999]).start()
    train.unread = context.Queue()
    train.unread.put(bytes(1 << 20))
    time.sleep(0.1)
    raise OSError("transient")

train()
raise SystemExit(7)
"""


def test_process_exits_with_its_code_once_the_last_attempts_work_is_done():
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], capture_output=True, text=True, timeout=60
    )
    assert (done.returncode, done.stdout) == (
        7,
        "the pool finished\n" * 2 + "exit handlers ran\n",
    ), done.stderr
