// The two ways to run many jobs in one launch. `Routines::run` picks a job's routine by number.
//
// A launch's table starts with its entries. Each holds the offset of a job's words in the table
// and, above that, a tile.

struct Launch {
  Word table, running;
  Index entries, batch, steps, repeats, done, reverse;

  DEVICE Word entry(Index index) const { return __ldg(global_memory<const Word>(table) + index); }

  DEVICE Job job(Word entry, Index done) const {
    const Call call = {batch, steps, reverse ? steps - 1 - done : done};
    return {global_memory<const Word>(table) + Index(entry), call};
  }
};

// Jobs that need nothing from each other. Each block does one tile of one of them.
template <class Routines>
DEVICE void grouped(Launch launch) {
  const Word entry = launch.entry(blockIdx.x);
  const Job job = launch.job(entry, launch.done);
  const int routine = job.is_due(launch.done) ? job[Job::ROUTINE] : -1;
  await_earlier_kernels();
  Routines::run(routine, job, entry >> 32);
}

// Each block takes one sample through every job, at every step.
template <class Routines>
DEVICE void persistent(Launch launch) {
  await_earlier_kernels();
  for (Index done = launch.done; done < launch.done + launch.repeats; ++done) {
    for (Index index = 0; index < launch.entries; ++index) {
      const Job job = launch.job(launch.entry(index), done);
      if (job.is_due(done)) Routines::run(job[Job::ROUTINE], job, blockIdx.x);
    }
    if (launch.running &&
        !__syncthreads_or(global_memory<Pack>(launch.running)[blockIdx.x][0] != 0))
      return;
  }
}
