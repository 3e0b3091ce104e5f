
// Gives a kernel's body its arguments. They are words of 64 bits, which come with the launch or lie in a table in
// device memory. From a table one launch serves many calls, and a graph that is replayed can have new sizes.

template <int COUNT> struct Words { u64 at[COUNT]; };

// The arguments of one call: `row` if there is one, and else `own`.
struct Arguments {
    const u64 *own, *row;

    __device__ __forceinline__ u64 word(int at) const { return row ? row[at] : own[at]; }
};

template <class T> struct Parameter {
    static_assert(sizeof(T) <= 8, "a struct is taken by reference");
    static constexpr int WORDS = 1;
    DEVICE T read(Arguments arguments, int at) { return bits_as<T>(arguments.word(at)); }
};

template <class T> struct Parameter<T*> {
    static constexpr int WORDS = 1;
    DEVICE T* read(Arguments arguments, int at) { return pointer_at<T>(arguments.word(at)); }
};

template <class T> struct Parameter<const T&> {
    static constexpr int WORDS = sizeof(T) / 8;
    DEVICE const T& read(Arguments arguments, int at) {
        return *(const T*)((arguments.row ? arguments.row : arguments.own) + at);
    }
};

template <int AT, class... Unread> struct Reader {
    template <auto BODY, class... Read> DEVICE void call(Arguments, const Read&... read) { BODY(read...); }
};

template <int AT, class Next, class... Unread> struct Reader<AT, Next, Unread...> {
    template <auto BODY, class... Read> DEVICE void call(Arguments arguments, const Read&... read) {
        typedef Reader<AT + Parameter<Next>::WORDS, Unread...> Rest;
        Rest::template call<BODY>(arguments, read..., Parameter<Next>::read(arguments, AT));
    }
};

template <class Body> struct Signature;
template <class... Parameters> struct Signature<void(Parameters...)> {
    static constexpr int WORDS = (0 + ... + Parameter<Parameters>::WORDS);
    typedef Words<WORDS> Own;

    // A table starts with a word for each launch: how many calls it has, above where their rows begin.
    template <auto BODY> DEVICE void run(const Own& own, const u64* table, u32 entry, u32 words) {
#ifndef __CUDA_ARCH__
        standin::expect(words == WORDS, "was given other arguments than it declares");
#endif
        u64 listed = table ? table[entry] : 1ull << 32;
#pragma unroll 1
        for (u32 call = blockIdx.y, calls = listed >> 32; call < calls; call += gridDim.y) {
            // The last call may still be using shared memory.
            if (call != blockIdx.y) __syncthreads();
            Arguments arguments = {own.at, table ? table + (u32)listed + (u64)call * words : nullptr};
            Reader<0, Parameters...>::template call<BODY>(arguments);
        }
    }
};
