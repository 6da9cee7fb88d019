// Buffers and tables, as layout.py makes them. The generated source defines `real` and THREADS.

using Word = long long;
using Index = unsigned;

constexpr Index LANES = 4;

struct alignas(16) Pack {
  real lanes[LANES];
  DEVICE real& operator[](Index lane) { return lanes[lane]; }
  DEVICE real operator[](Index lane) const { return lanes[lane]; }
};

DEVICE Pack splat(real x) { return {{x, x, x, x}}; }
DEVICE real infinity() { return __int_as_float(0x7f800000); }
DEVICE real not_a_number() { return __int_as_float(0x7fc00000); }

// Unlike fmax and fmin, these pass NaN on.
DEVICE real maximum(real a, real b) { return b > a || b != b ? b : a; }
DEVICE real minimum(real a, real b) { return b < a || b != b ? b : a; }

DEVICE void add_scaled(Pack& total, real scale, Pack x) {
#pragma unroll
  for (Index lane = 0; lane < LANES; ++lane) total[lane] = fma(scale, x[lane], total[lane]);
}

DEVICE void add_products(Pack& total, Pack a, Pack b) {
#pragma unroll
  for (Index lane = 0; lane < LANES; ++lane) total[lane] = fma(a[lane], b[lane], total[lane]);
}

struct Call {
  Index batch, steps, step;
};

struct Place {
  Index sample, position, pack;
};

// One kernel of the plan: its settings, and the address of everything that it touches.
struct Job {
  enum Field { ROUTINE, GATE, SPLITS, X, Y, TABLE, PARTIALS, ARRIVALS, BUFFERS };
  const Word* words;
  Call call;
  DEVICE Word operator[](int field) const { return __ldg(words + field); }

  // The gate holds the kernel's first step and, above that, its spare steps.
  DEVICE bool is_due(Index done) const {
    const Word gate = (*this)[GATE];
    return (done >= Index(gate)) & (done + Index(gate >> 32) < call.steps + (call.steps == 0));
  }
};

enum Kind { SHARED, BATCH, FRAMES };

// With AT_STEP, these samples are the current step's frame of a larger buffer.
template <Kind KIND, Index POSITIONS_, Index WIDTH_, bool AT_STEP = false>
struct Matrix {
  static constexpr Index POSITIONS = POSITIONS_, WIDTH = WIDTH_;
  static constexpr Index PACKS = (WIDTH + LANES - 1) / LANES, PITCH = PACKS * LANES;
  Pack* packs;

  DEVICE Matrix(Job job, int field) : packs(global_memory<Pack>(job[field])) {
    if (AT_STEP) packs += job.call.step * job.call.batch * POSITIONS * PACKS;
  }

  static DEVICE Index samples(Call call) {
    return KIND == SHARED ? 1 : KIND == BATCH ? call.batch : call.batch * call.steps;
  }

  static DEVICE Index offset(Index sample, Index position, Index pack) {
    return ((KIND == SHARED ? 0 : sample) * POSITIONS + (POSITIONS > 1 ? position : 0)) * PACKS +
           pack;
  }

  DEVICE Pack& pack(Index sample, Index position, Index pack) const {
    return packs[offset(sample, position, pack)];
  }

  DEVICE real element(Index sample, Index position, Index column) const {
    return pack(sample, position, column / LANES)[column % LANES];
  }

  static DEVICE bool holds(Index pack, Index lane) {
    return WIDTH == PITCH || (lane < WIDTH && pack * LANES + lane < WIDTH);
  }

  // An axis of length one is repeated.
  DEVICE Pack read(Place at) const {
    if (WIDTH == 1) return splat(element(at.sample, at.position, 0));
    return pack(at.sample, at.position, at.pack);
  }

  DEVICE void write(Place at, Pack x) const {
#pragma unroll
    for (Index lane = 0; lane < LANES; ++lane) x[lane] = holds(at.pack, lane) ? x[lane] : 0;
    pack(at.sample, at.position, at.pack) = x;
  }
};

// An output reads `source` through `tap`. A negative source is absent.
struct alignas(8) Read {
  int tap, source;
};

// For each output, the number of its reads and then SLOTS of them. Bundles reorder the outputs, so
// their tables also give each one's position.
template <Index SLOTS_>
struct Table {
  static constexpr Index SLOTS = SLOTS_;
  const Read* reads;
  DEVICE Table(Job job) : reads(global_memory<const Read>(job[Job::TABLE])) {}
  DEVICE Index count(Index output) const { return reads[output * (SLOTS + 1)].tap; }
  DEVICE int position(Index output) const { return reads[output * (SLOTS + 1)].source; }
  DEVICE Read at(Index output, Index slot) const { return reads[output * (SLOTS + 1) + 1 + slot]; }
};

// Each output reads its own position.
struct Dense {
  static constexpr Index SLOTS = 1;
  DEVICE Dense(Job) {}
  DEVICE Index count(Index) const { return 1; }
  // The mask tells the compiler that the source is never absent.
  DEVICE Read at(Index output, Index) const { return {0, int(output & 0x7fffffff)}; }
};
