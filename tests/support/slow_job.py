"""Jobs that behave on the host as slow training jobs do, with no framework: `python slow_job.py NAME`.

Each prints a line once it is going, and ends with its workers when its stdin closes.
"""

import asyncio
import hashlib
import multiprocessing
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time


def burn(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


def decode_image():
    burn(0.02)


def read_from_storage():
    burn(0.002)
    time.sleep(0.05)


def feed(batches, load, parent):
    while os.getppid() == parent:
        batches.put(load())


def train_from(batches):
    ready()
    while True:
        batches.get()  # the wait for data
        sum(range(20_000))  # the step; on Windows, `burn` can't take less than a tick of 10 to 16 ms


def with_workers(count, load, idle_threads=0):
    context = multiprocessing.get_context("fork")
    batches = context.SimpleQueue()
    for _ in range(count):
        context.Process(target=feed, args=[batches, load, os.getpid()], daemon=True).start()
    for _ in range(idle_threads):
        threading.Thread(target=threading.Event().wait, daemon=True).start()
    train_from(batches)


def one_worker():
    with_workers(1, decode_image)


def few_cores():
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    os.nice(19)  # so as not to hold up the other tests
    with_workers(3, decode_image)


def slow_reads():
    with_workers(2, read_from_storage)


def full_queue():
    context = multiprocessing.get_context("fork")
    batches = context.Queue(2)
    context.Process(target=feed, args=[batches, lambda: burn(0.01), os.getpid()], daemon=True).start()
    ready()
    while True:
        batches.get()
        signal.sigtimedwait([], 0.1)  # before Python 3.11, the kernel sees `time.sleep` as a poll


def short_epochs():
    ready()
    while True:
        subprocess.run(["head", "--bytes=20M", "/dev/zero"], stdout=subprocess.DEVNULL)
        time.sleep(0.1)


def once_busy_helper():
    busy_then_idle = "import os, time\nwhile time.process_time() < 0.3: pass\nprint(flush=True)\nos.read(0, 1)"
    subprocess.Popen([sys.executable, "-c", busy_then_idle], stdout=subprocess.PIPE).stdout.readline()
    slow_reads()


def server():
    def generate():
        while True:
            decode_image()

    async def serve():
        ready()
        while True:
            burn(0.001)
            await asyncio.sleep(0.05)

    threading.Thread(target=generate, daemon=True).start()
    asyncio.run(serve())


def sixteen_workers():
    with_workers(16, lambda: (burn(0.001), time.sleep(1)), idle_threads=30)


def loader_thread():
    batches = queue.SimpleQueue()
    threading.Thread(target=feed, args=[batches, decode_image, os.getppid()], daemon=True).start()
    train_from(batches)


def busy_main():
    ready()
    while True:
        decode_image()


def run_again_and_again(name, seconds, launcher=()):
    """A child of this name, which is busy for so long."""
    rename = f"with open('/proc/self/comm', 'w') as comm: comm.write('{name}')"
    code = f"import time\n{rename}\nwhile time.process_time() < {seconds}: pass"
    ready()
    while True:
        subprocess.run([*launcher, sys.executable, "-S", "-c", code])


def compiler():
    run_again_and_again("ptxas", 1)


def brief_compilers():
    run_again_and_again("cc1plus", 0.2, ["sh", "-c", 'for n in 1 2 3 4 5; do "$@"; done', "sh"])


def evaluator():
    run_again_and_again("evaluate", 1)


def thread_pool():
    def work():
        while True:
            hashlib.sha256(bytes(2**24))  # which lets go of Python's lock

    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    os.nice(19)
    ready()
    for _ in range(7):
        threading.Thread(target=work, daemon=True).start()
    work()


def simulate(connection, step):
    while True:
        connection.recv()
        connection.send(step())


def with_simulators(step):
    context = multiprocessing.get_context("fork")
    connections = []
    for _ in range(6):
        ours, theirs = context.Pipe()
        context.Process(target=simulate, args=[theirs, step], daemon=True).start()
        connections.append(ours)
    ready()
    while True:
        for connection in connections:
            connection.send("step")
            connection.recv()


def computing_simulators():
    with_simulators(lambda: burn(0.003))


def sleeping_simulators():
    with_simulators(lambda: signal.sigtimedwait([], 0.02))


def checkpoints():
    ready()
    with tempfile.TemporaryFile() as file:
        while True:
            file.seek(0)
            file.write(bytes(2**22))
            time.sleep(0.05)


def in_step_with_the_power():
    """For `power pulse:LO:HI:0.8`: the GPU works in the first half of each period."""
    ready()
    while True:
        time.sleep(0.4 - time.monotonic() % 0.4)  # the step
        log_gradients()


def log_gradients():
    if time.monotonic() % 0.8 >= 0.4:
        time.sleep(0.8 - time.monotonic() % 0.8)  # the planted line


def ranks(name="rank"):
    command = [sys.executable, __file__, name]
    started = [subprocess.Popen(command, env=os.environ | {"RANK": str(n)}, stdout=subprocess.PIPE) for n in range(4)]
    ready(*(int(each.stdout.readline()) for each in started))
    time.sleep(600)


def rank():
    ready()
    if os.environ["RANK"] == "2":
        next_batch()
    threading.Event().wait()  # the collective


def actors():
    ranks("actor")


def actor():
    """As Ray's do, it works in a second thread."""
    threading.Thread(target=lambda: rank(), daemon=True).start()
    asyncio.new_event_loop().run_forever()


def main():
    def train():  # a thread that is only ever seen asleep in its one function is taken for a watchdog
        checkpoints()

    threading.Thread(target=train, daemon=True).start()
    time.sleep(600)


def many_threads():
    def idle(depth):
        return idle(depth - 1) if depth else threading.Event().wait()

    for _ in range(500):
        threading.Thread(target=idle, args=[30], daemon=True).start()
    checkpoints()


def next_batch():
    queue.Queue().get()  # the empty queue


def ready(*pids):
    def end_with_stdin():
        os.read(0, 1)
        for worker in multiprocessing.active_children():
            worker.kill()
        os._exit(0)

    threading.Thread(target=end_with_stdin, daemon=True).start()
    print(*pids or [os.getpid()], flush=True)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
