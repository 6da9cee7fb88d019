// The routine that can do any kernel: SLICES threads share the terms of each pack of the result.
//
// Neighbouring threads go down STRIP positions before they go across, as a transpose wants.
// With ALONG they share one result, so that they read neighbouring terms of a row.
template <class Anchor, class Epilogue, Index SLICES, Index STRIP, bool ALONG>
struct Fold {
  using Result = typename Epilogue::Result;
  using Total = typename Anchor::Total;
  static constexpr Index OUTPUTS = THREADS / SLICES, FAN_IN = 8;
  static constexpr Index PER_SAMPLE =
      (Result::POSITIONS + STRIP - 1) / STRIP * STRIP * Result::PACKS;

  static DEVICE void tile(Job job, Index number) {
    const Index end = Result::samples(job.call) * PER_SAMPLE;
    if (number * OUTPUTS < end) outputs(job, number * OUTPUTS, end);
  }

  static DEVICE void sample(Job job, Index number) {
#pragma unroll 1
    for (Index first = 0; first < PER_SAMPLE; first += OUTPUTS) {
      outputs(job, number * PER_SAMPLE + first, (number + 1) * PER_SAMPLE);
      __syncthreads();
    }
  }

  static DEVICE Place place(Index output) {
    const Index column = output % PER_SAMPLE / STRIP;
    return {output / PER_SAMPLE, column / Result::PACKS * STRIP + output % STRIP,
            column % Result::PACKS};
  }

  static DEVICE void outputs(Job job, Index first, Index end) {
    const Index output = first + (ALONG ? threadIdx.x / SLICES : threadIdx.x % OUTPUTS);
    const Index slice = ALONG || SLICES == 1 ? threadIdx.x % SLICES : threadIdx.x / OUTPUTS;
    const Place at = place(output);
    const bool inside = output < end && at.position < Result::POSITIONS;

    const Anchor anchor(job);
    Epilogue epilogue;
    if (inside && slice == 0) epilogue.load(job, at);
    Total total = Anchor::start();
    if (inside) {
      // The count is usually a constant, and then so is the number of whole rounds.
      const Index count = anchor.count(at), whole = count - count % SLICES;
#pragma unroll 4
      for (Index term = 0; term < whole; term += SLICES) anchor.add(total, at, term + slice);
      if (whole + slice < count) anchor.add(total, at, whole + slice);
    }
    merge_slices<SLICES>(total, slice);
    if (inside && slice == 0) epilogue.store(job, at, Anchor::result(total));
  }

  template <Index LIVE>
  static DEVICE void merge_slices(Total& total, Index slice) {
    if constexpr (LIVE > 1) {
      constexpr Index LEFT = LIVE > 2 * FAN_IN ? LIVE / FAN_IN : 1;
      Total* own = shared_memory<Total>() + threadIdx.x;
      if (slice >= LEFT && slice < LIVE) *own = total;
      __syncthreads();
      if (slice < LEFT) {
#pragma unroll
        for (Index other = LEFT; other < LIVE; other += LEFT)
          Anchor::merge(total, own[ALONG ? other : other * OUTPUTS]);
      }
      merge_slices<LEFT>(total, slice);
    }
  }
};
