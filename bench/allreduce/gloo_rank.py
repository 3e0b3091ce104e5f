"""One of two Gloo ranks. For each line `ELEMENTS REPEATS` that it reads, it prints the seconds that one sum took."""

import sys
import time

import torch
import torch.distributed as dist


def main() -> None:
    rank, meeting_file = int(sys.argv[1]), sys.argv[2]
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{meeting_file}", rank=rank, world_size=2)
    print(torch.__version__, flush=True)
    for line in sys.stdin:
        elements, repeats = map(int, line.split())
        tensor = torch.full((elements,), 2.0 ** -(repeats + 1))
        dist.all_reduce(tensor)
        started = time.perf_counter()
        for _ in range(repeats):
            dist.all_reduce(tensor)
        seconds = (time.perf_counter() - started) / repeats
        assert tensor[-1] == 1, "Gloo gave a wrong sum"
        print(seconds, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
