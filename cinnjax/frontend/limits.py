"""The sizes at which work passes from our kernels to XLA's. They change speed, never results."""

# A product of [M, K] by [K, N], with any batch, is ours if one of these three holds. Past them, XLA's
# register-tiled routines gain more from reusing operands than we do from fusing the neighbours.
THIN_PRODUCT_WIDTH = 4  # M or N: matrix-vector products
THIN_PRODUCT_DEPTH = 4  # K: outer products
SMALL_PRODUCT_MULTIPLIES = 32 * 32 * 32  # M * K * N

# On a CPU, a product or convolution of floats is ours too if one of its three matrices is this small, as a
# layer's weights or an attention head's keys are. That one stays in the cache while the others pass by.
CACHED_MATRIX_BYTES = 512 << 10
LONG_SIDE = 2048  # with two longer sides the third matrix streams from memory, and the limit is halved

# A convolution is ours if one of these three holds. A tap is one input element that one output element reads.
FEW_TAPS = 16
DEPTHWISE_TAPS = 128
SMALL_CONVOLUTION_MULTIPLIES = 32 * 32 * 32

# The longest axis for `sort` and `top_k`. Our work per element grows with it, and XLA's with its logarithm.
SORT_LENGTH = 160
TOP_PASSES = 8  # `top_k` takes a pass for each of so few, along an axis of any length

# The largest side of a matrix that is factored or solved in a kernel. Past it, LAPACK's call has paid off.
MATRIX_SIDE = 16

# A write is small if it changes at most 1/SPARSITY of an array of over so many elements.
SPARSITY, LARGE_ARRAY = 8, 4096

# A constant up to this size is compiled into its groups, where it can fold. A larger one is an input, so that
# it is neither hashed nor copied, and groups that differ only in its values share their code.
EMBEDDED_ELEMENTS = 256

# The most equations that are copied into each group that needs their result, to save storing it.
COPIED_EQUATIONS = 16

# Under "auto", a loop-free group with fewer element operations than this cannot win back the cost of a call.
TINY_WORK = 16_384
COSTLY_OPERATION = 4  # what an element of a reduction or of an elementary function counts for
# With so many reductions and products, or equations of any kind, it can: XLA pays for each of its kernels.
MANY_REDUCTIONS = 32
MANY_EQUATIONS = 800

# A group is cut into pieces of at most so many equations and results. A call may overwrite as many inputs as
# it may have results: XLA's compile time grows with the cube of their number.
PIECE_EQUATIONS = 2_000
PIECE_RESULTS = 256
CUT_BYTES = 64 << 20  # no cut stores a larger array, unless the group reads or returns one as large

# A loop or branch with more equations than this has its bodies grouped instead. Under "auto", a group that
# could not be cut below it goes to XLA at once, as it would compile for too long.
GROUP_EQUATIONS = 10_000
