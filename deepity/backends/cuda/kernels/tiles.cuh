// The routine for products with enough rows to reuse their operands through shared memory.
//
// A block computes HEIGHT x WIDTH. Warps left over from covering that share out its depth, and
// when there are too few tiles to fill the GPU, SPLIT lets several blocks do the same.
template <class Operands, class Epilogue, template <bool, Index, Index> class Sums, Index HEIGHT,
          Index WIDTH, Index DEPTH, Index STAGES, bool SPLIT>
struct Tiles {
  using Result = typename Epilogue::Result;
  static constexpr bool TRANSPOSED = Operands::TRANSPOSED;
  static constexpr Index PACKS = WIDTH / LANES, ACROSS = (Result::PACKS + PACKS - 1) / PACKS;
  static constexpr Index SLICES = THREADS * WARP / (HEIGHT * WIDTH);

  // The extra packs in each stride keep neighbouring rows in different banks.
  static constexpr Index LEFT_ROWS = TRANSPOSED ? DEPTH : HEIGHT;
  static constexpr Index LEFT_PACKS = (TRANSPOSED ? HEIGHT : DEPTH) / LANES;
  static constexpr Index LEFT_STRIDE = LEFT_PACKS + (TRANSPOSED ? 2 : 1), RIGHT_STRIDE = PACKS + 2;
  static constexpr Index LEFT_SIZE = LEFT_ROWS * LEFT_STRIDE;
  static constexpr Index STAGE_SIZE = LEFT_SIZE + DEPTH * RIGHT_STRIDE, SUMS_STRIDE = PACKS + 1;

  const Job job;
  const Operands operands;
  const Index number, top, first_pack;

  static DEVICE void tile(Job job, Index block) {
    const Index splits = SPLIT ? job[Job::SPLITS] : 1, number = block / splits;
    const Index corner = number / Operands::GROUPS;
    const Tiles self = {job, Operands(job, number % Operands::GROUPS), number,
                        corner / ACROSS * HEIGHT, corner % ACROSS * PACKS};
    if (self.top >= self.operands.rows) return;
    Epilogue first;
    self.load(first, threadIdx.x);
    self.multiply(block % splits, splits);
    if (SPLIT && !self.is_last_to_arrive(block, splits)) return;
    self.finish(first, splits);
  }

  static DEVICE Index left_offset(Index row, Index k) {
    return TRANSPOSED ? k * LEFT_STRIDE + row / LANES : row * LEFT_STRIDE + k / LANES;
  }

  // Leaves each slice's sums in shared memory.
  DEVICE void multiply(Index split, Index splits) const {
    const Index each = (operands.depth + DEPTH * splits - 1) / (DEPTH * splits);
    const Index warp = threadIdx.x / WARP, slice = warp % SLICES;
    const Index row = warp / SLICES / (WIDTH / WARP) * WARP;
    const Index pack = warp / SLICES % (WIDTH / WARP) * (WARP / LANES);
    const Index left = left_offset(row, slice * WARP_DEPTH);
    const Index right = LEFT_SIZE + slice * WARP_DEPTH * RIGHT_STRIDE + pack;
    Pack* const memory = shared_memory<Pack>();
    Sums<TRANSPOSED, LEFT_STRIDE, RIGHT_STRIDE> sums;
#pragma unroll 1
    for (Index ahead = 0; ahead < each + STAGES - 1; ++ahead) {
      const bool filled = ahead >= STAGES - 1;
      if (filled) {
        await_copies<STAGES - 2>();
        __syncthreads();
      }
      if (ahead < each) fetch(memory + ahead % STAGES * STAGE_SIZE, (split * each + ahead) * DEPTH);
      end_batch_of_copies();
      if (!filled) continue;
      const Pack* stage = memory + (ahead + 1) % STAGES * STAGE_SIZE;
#pragma unroll
      for (Index k = 0; k < DEPTH; k += SLICES * WARP_DEPTH)
        sums.add(stage + left + left_offset(0, k), stage + right + k * RIGHT_STRIDE);
    }
    __syncthreads();
    sums.spill(memory + (slice * HEIGHT + row) * SUMS_STRIDE + pack, SUMS_STRIDE);
    __syncthreads();
  }

  DEVICE void fetch(Pack* stage, Index first) const {
#pragma unroll
    for (Index start = 0; start < LEFT_ROWS; start += THREADS / LEFT_PACKS) {
      const Index line = start + threadIdx.x / LEFT_PACKS, pack = threadIdx.x % LEFT_PACKS;
      const Index row = top + (TRANSPOSED ? pack * LANES : line);
      const Index k = first + (TRANSPOSED ? line : pack * LANES);
      copy(stage + line * LEFT_STRIDE + pack, operands.x.packs,
           row < operands.rows && k < operands.depth ? operands.left(row, k) : NOWHERE);
    }
#pragma unroll
    for (Index start = 0; start < DEPTH; start += THREADS / PACKS) {
      const Index line = start + threadIdx.x / PACKS, pack = threadIdx.x % PACKS;
      const bool inside = first + line < operands.depth && first_pack + pack < Result::PACKS;
      copy(stage + LEFT_SIZE + line * RIGHT_STRIDE + pack, operands.y.packs,
           inside ? operands.right(top, first + line, first_pack + pack) : NOWHERE);
    }
  }

  static DEVICE void copy(Pack* to, const Pack* from, Index offset) {
    from += offset == NOWHERE ? 0 : offset;
#pragma unroll
    for (Index lane = 0; lane < LANES; lane += 16 / sizeof(real))
      start_copy(to->lanes + lane, from->lanes + lane, offset != NOWHERE);
  }

  static DEVICE Pack sum_of_slices(Index index) {
    const Pack* first = shared_memory<Pack>() + index / PACKS * SUMS_STRIDE + index % PACKS;
    Pack total = *first;
#pragma unroll
    for (Index slice = 1; slice < SLICES; ++slice)
      Sum::merge(total, first[slice * HEIGHT * SUMS_STRIDE]);
    return total;
  }

  DEVICE Pack* partials(Index block) const {
    return global_memory<Pack>(job[Job::PARTIALS]) + block * HEIGHT * PACKS;
  }

  DEVICE bool is_last_to_arrive(Index block, Index splits) const {
    for (Index index = threadIdx.x; index < HEIGHT * PACKS; index += THREADS)
      partials(block)[index] = sum_of_slices(index);
    __threadfence();
    __syncthreads();
    // The count wraps round to zero, ready for the next time.
    Index* arrivals = global_memory<Index>(job[Job::ARRIVALS]) + number;
    const bool last =
        __syncthreads_or(threadIdx.x == 0 && atomicInc(arrivals, splits - 1) == splits - 1);
    __threadfence();
    return last;
  }

  // Always in the same order, so that results do not depend on which block came last.
  DEVICE Pack sum_of_splits(Index index, Index splits) const {
    Pack total = splat(0);
#pragma unroll 8
    for (Index split = 0; split < splits; ++split)
      Sum::merge(total, partials(number * splits + split)[index]);
    return total;
  }

  // Where the tile's pack of this number belongs, and whether that is within the result.
  DEVICE bool find(Index index, Place& at) const {
    const Index row = top + index / PACKS;
    at = operands.place(row, first_pack + index % PACKS);
    return index < HEIGHT * PACKS && operands.has(row) && at.pack < Result::PACKS;
  }

  DEVICE void load(Epilogue& epilogue, Index index) const {
    if (Place at; find(index, at)) epilogue.load(job, at);
  }

  // Each pack's operands are on their way while the one before it is finished.
  DEVICE void finish(Epilogue next, Index splits) const {
#pragma unroll 1
    for (Index index = threadIdx.x; index < HEIGHT * PACKS; index += THREADS) {
      const Epilogue current = next;
      load(next, index + THREADS);
      if (Place at; find(index, at))
        current.store(job, at, SPLIT ? sum_of_splits(index, splits) : sum_of_slices(index));
    }
  }
};
