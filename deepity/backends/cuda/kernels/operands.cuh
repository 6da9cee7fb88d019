// Products and weight gradients as (rows x depth) by (depth x columns), with no patches in memory.
//
// `left` and `right` give the offset of a pack in `x` and `y` that a row needs, or NOWHERE for
// zeros. Rows and depth count the padding of `x`, so that no pack lies across two taps.

constexpr Index NOWHERE = ~0u;

// With a BUNDLE, each tile has only so many positions. They have the same taps, so it skips the rest.
template <class T, Index BUNDLE, Index GROUPS_>
struct ProductOperands : T {
  using X = typename T::X;
  using Y = typename T::Y;
  static constexpr bool TRANSPOSED = false;
  static constexpr Index GROUPS = GROUPS_, EACH = BUNDLE ? BUNDLE : T::Result::POSITIONS;
  Index first, rows, depth;

  DEVICE ProductOperands(Job job, Index group)
      : T(job),
        first(group * BUNDLE),
        rows(T::Result::samples(job.call) * EACH),
        depth((BUNDLE ? this->reads.count(first) : T::Reads::SLOTS) * X::PITCH) {}

  DEVICE int position(Index row) const {
    if constexpr (BUNDLE > 1) return this->reads.position(first + row % EACH);
    return first + row % EACH;
  }

  DEVICE bool has(Index row) const { return row < rows && (BUNDLE < 2 || position(row) >= 0); }

  DEVICE Place place(Index row, Index pack) const {
    return {row / EACH, Index(position(row)), pack};
  }

  static DEVICE Index slot(Index k) { return T::Reads::SLOTS > 1 ? k / X::PITCH : 0; }

  DEVICE Index left(Index row, Index k) const {
    const int source = this->reads.at(first + row % EACH, slot(k)).source;
    return source < 0 ? NOWHERE : X::offset(row / EACH, source, (k - slot(k) * X::PITCH) / LANES);
  }

  DEVICE Index right(Index, Index k, Index pack) const {
    const Index column = k - slot(k) * X::PITCH;
    const Index tap = BUNDLE ? this->reads.at(first, slot(k)).tap : slot(k);
    const bool padding = X::WIDTH < X::PITCH && column >= X::WIDTH;
    return padding ? NOWHERE : Y::offset(0, tap * X::WIDTH + column, pack);
  }
};

// Here a pack of `x` runs along the rows.
template <class T>
struct OuterOperands : T {
  using X = typename T::X;
  using Y = typename T::Y;
  static constexpr bool TRANSPOSED = true;
  static constexpr Index GROUPS = 1, rows = T::Reads::SLOTS * X::PITCH;
  Index depth;

  DEVICE OuterOperands(Job job, Index) : T(job), depth(Y::samples(job.call) * Y::POSITIONS) {}

  DEVICE bool has(Index row) const { return row < rows && row % X::PITCH < X::WIDTH; }

  DEVICE Place place(Index row, Index pack) const {
    return {0, row / X::PITCH * X::WIDTH + row % X::PITCH, pack};
  }

  DEVICE Index left(Index row, Index k) const {
    const int source = this->reads.at(k % Y::POSITIONS, row / X::PITCH).source;
    return source < 0 ? NOWHERE : X::offset(k / Y::POSITIONS, source, row % X::PITCH / LANES);
  }

  DEVICE Index right(Index, Index k, Index pack) const { return k * Y::PACKS + pack; }
};

// Each head of each sample takes SPAN rows, which are whole tiles, since it has its own `y`.
template <class T, Index SPAN, bool TRANSPOSED_>
struct HeadOperands : T {
  using X = typename T::X;
  static constexpr bool TRANSPOSED = TRANSPOSED_;
  static constexpr Index GROUPS = 1, HEADS = T::Result::POSITIONS / T::ROWS;
  static constexpr Index depth = T::TERMS;
  Index rows;

  DEVICE HeadOperands(Job job, Index) : T(job), rows(T::Result::samples(job.call) * HEADS * SPAN) {}

  DEVICE bool has(Index row) const { return row < rows && row % SPAN < T::ROWS; }

  static DEVICE Place place(Index row, Index pack) {
    return {row / SPAN / HEADS, row / SPAN % HEADS * T::ROWS + row % SPAN, pack};
  }

  static DEVICE Index term(Index row, Index k) { return row / SPAN % HEADS * depth + k; }

  DEVICE Index left(Index row, Index k) const {
    const Place at = place(row, k / LANES);
    if (!has(row)) return NOWHERE;
    return TRANSPOSED ? X::offset(at.sample, term(row, k), row % SPAN / LANES)
                      : X::offset(at.sample, at.position, at.pack);
  }

  DEVICE Index right(Index row, Index k, Index pack) const {
    return T::Y::offset(place(row, pack).sample, term(row, k), pack);
  }
};

template <class T, Index SPAN>
using SampleProductOperands = HeadOperands<SampleProduct<T>, SPAN, false>;
template <class T, Index SPAN>
using SampleOuterOperands = HeadOperands<SampleOuter<T>, SPAN, true>;
