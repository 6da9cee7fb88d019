// A warp's 32 x 32 share of a product. `add` takes it eight steps deeper, from shared memory.
//
// Strides are in packs. The left operand lies by rows, or if TRANSPOSED by depth, like the right.

constexpr Index WARP = 32, WARP_DEPTH = 8;

// Each thread has eight rows of one pack.
template <bool TRANSPOSED, Index LEFT_STRIDE, Index RIGHT_STRIDE>
struct ExactSums {
  Pack sums[8] = {};
  // Shared memory serves twice as many lanes at once if they ask for the same packs in pairs.
  const Index down = threadIdx.x % 2 + threadIdx.x % WARP / 16 * 2, across = threadIdx.x / 2 % 8;

  DEVICE void add(const Pack* left, const Pack* right) {
    // Moving the pointers first leaves offsets that fit in the instructions.
    left += TRANSPOSED ? down : down * LEFT_STRIDE;
    right += across;
    Pack inputs[8];
#pragma unroll
    for (Index k = 0; k < WARP_DEPTH; ++k) {
      const Pack weights = right[k * RIGHT_STRIDE];
#pragma unroll
      for (Index i = 0; i < 8; ++i) {
        if (TRANSPOSED && i % LANES == 0) inputs[i] = left[k * LEFT_STRIDE + i];
        if (!TRANSPOSED && k % LANES == 0) inputs[i] = left[i * 4 * LEFT_STRIDE + k / LANES];
        const real input = TRANSPOSED ? inputs[i - i % LANES][i % LANES] : inputs[i][k % LANES];
        add_scaled(sums[i], input, weights);
      }
    }
  }

  DEVICE void spill(Pack* to, Index stride) const {
    to += (TRANSPOSED ? down * 4 : down) * stride + across;
#pragma unroll
    for (Index i = 0; i < 8; ++i) to[(TRANSPOSED ? i / 4 * 16 + i % 4 : i * 4) * stride] = sums[i];
  }
};

// Two by four fragments, laid out as the tensor cores' m16n8k8 instruction has them.
template <bool TRANSPOSED, Index LEFT_STRIDE, Index RIGHT_STRIDE>
struct LowPrecisionSums {
  float sums[2][4][4] = {};
  const Index group = threadIdx.x % WARP / 4, member = threadIdx.x % 4;

  DEVICE void add(const Pack* left, const Pack* right) {
    constexpr Index ROW = TRANSPOSED ? 1 : LEFT_STRIDE * LANES;
    constexpr Index STEP = TRANSPOSED ? LEFT_STRIDE * LANES : 1;
    const real* x = reinterpret_cast<const real*>(left) + (group * ROW + member * STEP);
    const real* y = reinterpret_cast<const real*>(right + member * RIGHT_STRIDE) + group;
    unsigned inputs[2][4], weights[4][2];
#pragma unroll
    for (Index i = 0; i < 8; ++i) {
      inputs[i / 4][i % 4] = to_tf32(x[(i / 4 * 16 + i % 2 * 8) * ROW + i / 2 % 2 * 4 * STEP]);
      weights[i / 2][i % 2] = to_tf32(y[i % 2 * 4 * RIGHT_STRIDE * LANES + i / 2 * 8]);
    }
#pragma unroll
    for (Index i = 0; i < 8; ++i) warp_product(sums[i / 4][i % 4], inputs[i / 4], weights[i % 4]);
  }

  DEVICE void spill(Pack* to, Index stride) const {
    real* first = reinterpret_cast<real*>(to + group * stride) + member * 2;
#pragma unroll
    for (Index i = 0; i < 32; ++i) {
      const Index row = i / 16 * 16 + i / 2 % 2 * 8, column = i / 4 % 4 * 8 + i % 2;
      first[row * stride * LANES + column] = sums[i / 16][i / 4 % 4][i % 4];
    }
  }
};
