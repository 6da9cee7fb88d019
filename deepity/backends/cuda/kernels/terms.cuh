// Every structured primitive, as `count` terms that are merged into each pack of its result.

struct Sum {
  using Total = Pack;
  static DEVICE Total start() { return splat(0); }
  static DEVICE void merge(Total& total, Pack x) { add_scaled(total, 1, x); }
  static DEVICE Pack result(Total total) { return total; }
};

struct Max {
  using Total = Pack;
  static DEVICE Total start() { return splat(-infinity()); }
  static DEVICE void merge(Total& total, Pack x) {
#pragma unroll
    for (Index lane = 0; lane < LANES; ++lane) total[lane] = maximum(total[lane], x[lane]);
  }
  static DEVICE Pack result(Total total) { return total; }
};

// The terms of a kernel without an anchor.
struct Nothing : Sum {
  DEVICE Nothing(Job) {}
  DEVICE Index count(Place) const { return 0; }
  DEVICE void add(Total&, Place, Index) const {}
};

template <class Result_, class X_, class Y_, class Reads_, class How = Sum>
struct Terms : How {
  using Result = Result_;
  using X = X_;
  using Y = Y_;
  using Reads = Reads_;
  X x;
  Y y;
  Reads reads;
  Call call;
  DEVICE Terms(Job job) : x(job, Job::X), y(job, Job::Y), reads(job), call(job.call) {}
};

// A result that cuBLAS has left in `x`.
template <class T>
struct Stored : T {
  using T::T;
  DEVICE Index count(Place) const { return 1; }
  DEVICE void add(Pack& total, Place at, Index) const { total = this->x.read(at); }
};

template <class T>
struct Product : T {
  using T::T;
  using X = typename T::X;
  DEVICE Index count(Place at) const { return this->reads.count(at.position) * X::PACKS; }
  DEVICE void add(Pack& total, Place at, Index term) const {
    const Index slot = T::Reads::SLOTS > 1 ? term / X::PACKS : 0, pack = term - slot * X::PACKS;
    const Read read = this->reads.at(at.position, slot);
    const Pack inputs = this->x.pack(at.sample, read.source, pack);
#pragma unroll
    for (Index lane = 0; lane < LANES && lane < X::WIDTH; ++lane) {
      // Padding is zero, so any row of the weights will do for it, and no branch is needed.
      const Index column = X::holds(pack, lane) ? pack * LANES + lane : 0;
      add_scaled(total, inputs[lane], this->y.pack(0, read.tap * X::WIDTH + column, at.pack));
    }
  }
};

template <class T>
struct Outer : T {
  using T::T;
  using X = typename T::X;
  using Y = typename T::Y;
  DEVICE Index count(Place) const { return Y::samples(this->call) * Y::POSITIONS; }
  DEVICE void add(Pack& total, Place at, Index term) const {
    const Index sample = term / Y::POSITIONS, position = term % Y::POSITIONS;
    const int source = this->reads.at(position, at.position / X::WIDTH).source;
    const real input = source < 0 ? 0 : this->x.element(sample, source, at.position % X::WIDTH);
    add_scaled(total, input, this->y.pack(sample, position, at.pack));
  }
};

template <class T>
struct Depthwise : T {
  using T::T;
  DEVICE Index count(Place at) const { return this->reads.count(at.position); }
  DEVICE void add(Pack& total, Place at, Index term) const {
    const Read read = this->reads.at(at.position, term);
    add_products(total, this->x.pack(at.sample, read.source, at.pack),
                 this->y.pack(0, read.tap, at.pack));
  }
};

template <class T>
struct DepthwiseOuter : Outer<T> {
  using Outer<T>::Outer;
  DEVICE void add(Pack& total, Place at, Index term) const {
    const Index sample = term / T::Y::POSITIONS, position = term % T::Y::POSITIONS;
    const int source = this->reads.at(position, at.position).source;
    if (source >= 0)
      add_products(total, this->x.pack(sample, source, at.pack),
                   this->y.pack(sample, position, at.pack));
  }
};

template <class T>
struct SampleProduct : T {
  using T::T;
  static constexpr Index TERMS = T::X::WIDTH, ROWS = T::X::POSITIONS / (T::Y::POSITIONS / TERMS);
  DEVICE Index count(Place) const { return T::X::PACKS; }
  DEVICE void add(Pack& total, Place at, Index term) const {
    const Pack inputs = this->x.pack(at.sample, at.position, term);
    const Index first = at.position / ROWS * TERMS + term * LANES;
#pragma unroll
    for (Index lane = 0; lane < LANES; ++lane)
      if (T::X::holds(term, lane))
        add_scaled(total, inputs[lane], this->y.pack(at.sample, first + lane, at.pack));
  }
};

template <class T>
struct SampleOuter : T {
  using T::T;
  static constexpr Index ROWS = T::X::WIDTH, TERMS = T::Y::POSITIONS / (T::Result::POSITIONS / ROWS);
  DEVICE Index count(Place) const { return TERMS; }
  DEVICE void add(Pack& total, Place at, Index term) const {
    const Index source = at.position / ROWS * TERMS + term;
    add_scaled(total, this->x.element(at.sample, source, at.position % ROWS),
               this->y.pack(at.sample, source, at.pack));
  }
};

template <class T>
struct Gather : T {
  using T::T;
  DEVICE Index count(Place) const { return 1; }
  DEVICE void add(Pack& total, Place at, Index) const {
    const real token = this->x.element(at.sample, at.position, 0);
    const bool is_row = token >= 0 && token < T::Y::POSITIONS && token == Index(token);
    total = is_row ? this->y.pack(0, Index(token), at.pack) : splat(not_a_number());
  }
};

// Each row looks through every token, which needs no atomics and fixes the order of its sum.
template <class T>
struct ScatterAdd : Outer<T> {
  using Outer<T>::Outer;
  DEVICE void add(Pack& total, Place at, Index term) const {
    const Index sample = term / T::Y::POSITIONS, position = term % T::Y::POSITIONS;
    if (this->y.element(sample, position, 0) == real(at.position))
      T::merge(total, this->x.pack(sample, position, at.pack));
  }
};

template <class T>
struct Transpose : T {
  using T::T;
  DEVICE Index count(Place) const { return 1; }
  DEVICE void add(Pack& total, Place at, Index) const {
    const Index tap = at.position / T::X::WIDTH, column = at.position % T::X::WIDTH;
    const Index first = tap * T::Result::WIDTH + at.pack * LANES;
#pragma unroll
    for (Index lane = 0; lane < LANES; ++lane)
      if (T::Result::holds(at.pack, lane)) total[lane] = this->x.element(0, first + lane, column);
  }
};

template <class T>
struct Columns : T {
  using T::T;
  DEVICE Index count(Place) const { return T::X::PACKS; }
  DEVICE void add(Pack& total, Place at, Index term) const {
    Pack values = this->x.pack(at.sample, at.position, term);
#pragma unroll
    for (Index lane = 0; lane < LANES; ++lane)
      if (!T::X::holds(term, lane)) values[lane] = T::start()[lane];
    T::merge(total, values);
  }
  static DEVICE Pack result(Pack total) {
    T::merge(total, {{total[2], total[3]}});
    T::merge(total, {{total[1]}});
    return total;
  }
};

template <class T>
struct Batch : T {
  using T::T;
  DEVICE Index count(Place) const { return T::X::samples(this->call); }
  DEVICE void add(Pack& total, Place at, Index term) const {
    T::merge(total, this->x.pack(term, at.position, at.pack));
  }
};

template <class T>
struct Pool : T {
  using T::T;
  DEVICE Index count(Place at) const { return this->reads.count(at.position); }
  DEVICE void add(Pack& total, Place at, Index term) const {
    T::merge(total, this->x.pack(at.sample, this->reads.at(at.position, term).source, at.pack));
  }
};

template <class T>
struct Winners : Pool<T> {
  using Pool<T>::Pool;
  struct Total {
    Pack value, term, source;
  };
  static DEVICE Total start() { return {splat(-infinity()), splat(infinity()), splat(0)}; }
  static DEVICE void merge(Total& total, const Total& other) {
#pragma unroll
    for (Index lane = 0; lane < LANES; ++lane) {
      const real best = total.value[lane], value = other.value[lane];
      if (value > best || (value == best && other.term[lane] < total.term[lane])) {
        total.value[lane] = value;
        total.term[lane] = other.term[lane];
        total.source[lane] = other.source[lane];
      }
    }
  }
  DEVICE void add(Total& total, Place at, Index term) const {
    const int source = this->reads.at(at.position, term).source;
    merge(total, {this->x.pack(at.sample, source, at.pack), splat(term), splat(source)});
  }
  static DEVICE Pack result(const Total& total) { return total.source; }
};

template <class T>
struct Unpool : Pool<T> {
  using Pool<T>::Pool;
  DEVICE void add(Pack& total, Place at, Index term) const {
    const int source = this->reads.at(at.position, term).source;
    const Pack shares = this->x.pack(at.sample, source, at.pack);
    const Pack winners = this->y.pack(at.sample, source, at.pack);
#pragma unroll
    for (Index lane = 0; lane < LANES; ++lane)
      total[lane] += winners[lane] == real(at.position) ? shares[lane] : 0;
  }
};

template <class T>
struct Take : T {
  using T::T;
  DEVICE Index count(Place) const { return T::Reads::SLOTS; }
  DEVICE void add(Pack& total, Place at, Index term) const {
    const Index first = at.position * T::Result::WIDTH + at.pack * LANES;
#pragma unroll
    for (Index lane = 0; lane < LANES; ++lane) {
      const int source =
          T::Result::holds(at.pack, lane) ? this->reads.at(first + lane, term).source : -1;
      if (source >= 0)
        total[lane] += this->x.element(at.sample, source / T::X::WIDTH, source % T::X::WIDTH);
    }
  }
};
