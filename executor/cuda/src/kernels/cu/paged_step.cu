// A step of generation as `paging.rs` describes it, and one layer's part of a page: head after head, each with its keys
// and then its values, slot after slot.
namespace $name_step {

constexpr u32 KEY_HEADS = $key_heads, SLOTS = $page_tokens;
constexpr u32 KEYS_LEN = SLOTS * $depth, HEAD_LEN = KEYS_LEN + SLOTS * $value_depth;

struct Halves { u32 low, high; };

struct Step {
    u64 description;
    i64 resident, sequences, columns, tokens;

    __device__ __forceinline__ const u64* words() const { return generic_at<u64>(description); }
    __device__ __forceinline__ Halves after_tables(i64 at) const {
        return bits_as<Halves>(words()[sequences * columns + at]);
    }
    __device__ __forceinline__ u32 position(u32 token) const { return after_tables(token).low; }
    __device__ __forceinline__ const u64* pages(u32 token) const {
        return words() + after_tables(token).high * columns;
    }
    // In bytes, from the start of a page.
    __device__ __forceinline__ u64 head_offset(u32 key_head) const {
        return words()[-1 - resident] + (u64)key_head * HEAD_LEN * sizeof($T);
    }
    __device__ __forceinline__ u32 chunks() const { return after_tables(tokens).high; }
    __device__ __forceinline__ u32 decoded_pages() const { return after_tables(tokens).low; }
    __device__ __forceinline__ u32 first_token(u32 chunk) const { return after_tables(tokens + 1 + chunk).high; }
    __device__ __forceinline__ u32 decoded_before(u32 chunk) const { return after_tables(tokens + 1 + chunk).low; }
};

}

