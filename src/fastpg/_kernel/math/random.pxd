"""Random streams that use Doty-Humphrey's SFC64, as in NumPy. Its additions, shifts and XORs vectorize well."""
from libc.math cimport M_PI
from libc.stdint cimport int64_t, uint64_t

from ..simd.f64x4 cimport f64x4, from_bits, get_first, splat, sqrt4, u64x4
from .elementary cimport cos, log


ctypedef struct Stream:
    # The state is four words, `stride` apart, so that the streams of several lanes can be interleaved.
    uint64_t* words
    Py_ssize_t stride


ctypedef fused word_t:
    uint64_t
    u64x4


cdef inline word_t advance_sfc64(word_t* words, Py_ssize_t stride) noexcept nogil:
    cdef word_t a = words[0]
    cdef word_t b = words[stride]
    cdef word_t c = words[2 * stride]
    cdef word_t counter = words[3 * stride]
    cdef word_t result = a + b + counter
    words[0] = b ^ (b >> 11)
    words[stride] = c + (c << 3)
    words[2 * stride] = ((c << 24) | (c >> 40)) + result
    words[3 * stride] = counter + 1
    return result


cdef inline uint64_t next_uint64(Stream stream) noexcept nogil:
    return advance_sfc64[uint64_t](stream.words, stream.stride)


cdef inline u64x4 next_u64x4(Stream stream) noexcept nogil:
    """Return the next word of `stream` and of each of the three streams interleaved after it."""
    return advance_sfc64[u64x4](<u64x4*>stream.words, stream.stride // 4)


cdef inline void copy_stream(Stream target, Stream source) noexcept nogil:
    cdef int i
    for i in range(4):
        target.words[i * target.stride] = source.words[i * source.stride]


cdef inline word_t hash_splitmix64(word_t z) noexcept nogil:
    """Hash `z` with the output function of SplitMix64."""
    z = (z ^ (z >> 30)) * <uint64_t>0xBF58476D1CE4E5B9ULL
    z = (z ^ (z >> 27)) * <uint64_t>0x94D049BB133111EBULL
    return z ^ (z >> 31)


cdef inline void seed_sfc64(word_t* words, Py_ssize_t stride, const uint64_t* key, word_t stream_index) noexcept nogil:
    cdef word_t offset = stream_index * <uint64_t>0x9E3779B97F4A7C15ULL
    cdef int i
    for i in range(3):
        words[i * stride] = hash_splitmix64[word_t](offset + key[i])
    words[3 * stride] = (offset ^ offset) + 1  # 1 in each element


cdef inline void seed_stream(Stream stream, const uint64_t* key, uint64_t stream_index) noexcept nogil:
    """Seed stream `stream_index` of the three-word `key`. Each word is hashed, so no warm-up draws are needed."""
    seed_sfc64[uint64_t](stream.words, stream.stride, key, stream_index)


cdef inline void seed_four_streams(Stream stream, const uint64_t* key, uint64_t first_index) noexcept nogil:
    """Seed `stream` and the three streams interleaved after it, with consecutive indices from `first_index`."""
    cdef uint64_t offsets[4]
    offsets[:] = [0, 1, 2, 3]
    seed_sfc64[u64x4](<u64x4*>stream.words, stream.stride // 4, key, (<u64x4*>offsets)[0] + first_index)


cdef inline double sample_uniform(Stream stream) noexcept nogil:
    """Sample uniformly from the midpoints of 2⁵² equal subintervals of (0, 1)."""
    return <int64_t>((next_uint64(stream) >> 11) | 1) * 1.1102230246251565e-16  # 2⁻⁵³


cdef inline f64x4 to_uniforms(u64x4 words) noexcept nogil:
    """Convert four random words to uniforms, with the same result as `sample_uniform`."""
    return from_bits((words >> 12) | 0x3FF0000000000000ULL) - 0.9999999999999999


cdef inline double sample_exponential(Stream stream) noexcept nogil:
    return -get_first(log(splat(sample_uniform(stream))))


cdef inline f64x4 to_normals(f64x4 radius_uniforms, f64x4 angle_uniforms) noexcept nogil:
    """Convert pairs of uniforms to standard normals with the Box-Muller transform. Magnitudes never exceed 8.6."""
    return sqrt4(log(radius_uniforms) * -2.0) * cos(angle_uniforms * (2 * M_PI))


cdef inline double sample_normal(Stream stream) noexcept nogil:
    cdef double radius_uniform = sample_uniform(stream)
    return get_first(to_normals(splat(radius_uniform), splat(sample_uniform(stream))))


cdef inline f64x4 sample_four_normals(Stream stream) noexcept nogil:
    """Apply `sample_normal` to `stream` and to each of the three streams interleaved after it."""
    cdef f64x4 radius_uniforms = to_uniforms(next_u64x4(stream))
    return to_normals(radius_uniforms, to_uniforms(next_u64x4(stream)))
