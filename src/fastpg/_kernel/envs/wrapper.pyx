"""An environment with observation wrappers, which steps a base environment and transforms its observations.

The step count and the frame histories are fields of the lane's state, so they are moved, paused and saved with it.
The lanes of a vector have the same layers, except for the padding of frames and the divisor of the time.
"""
from libc.stdint cimport int32_t
from libc.string cimport memcpy, memset

from ..rollout.step cimport Layout, Step, align_to_vector, get_record_mask, get_step_field
from ..rollout.step_batch cimport LANES, pop_lowest_bit
from ..simd.f64x4 cimport f64x4, round_up4, splat, store, unlikely
from ..simd.width cimport Width, copy_vectors, dispatch_exact_width, dispatch_vector_count
from ..utils.status cimport OK
from .environment cimport COMPILED, TABLE, Environment, VectorEnv, export_environment, get_state_field
from .wrapper_layers cimport APPEND_TIME, ENCODE_ONE_HOT, STACK_FRAMES, Layer, Wrapper


cdef enum:
    MIN_PACKED_LANE_COUNT = 4
    MAX_PACKED_STATE_SIZE = 16  # copying a larger state costs more than a batch call saves


ctypedef struct BaseView:
    # A model's batch functions assume that the states are packed, with no wrapper fields between them. They therefore
    # either get a packed copy, or are called for one lane at a time, as they are if `VectorEnv.is_mixed` is set.
    double packed_states[LANES * MAX_PACKED_STATE_SIZE]
    VectorEnv* envs
    bint is_packed
    # The original values of these members of `envs`.
    double* states
    Py_ssize_t lane_stride
    bint is_mixed


ctypedef struct LayerArgs:
    VectorEnv* envs
    Step** steps
    unsigned lanes
    int layer_index


cdef inline const Wrapper* get_wrapper(const VectorEnv* envs, int lane) noexcept nogil:
    return <const Wrapper*>envs.environments[lane].wrapper


cdef inline double* get_step_count(const VectorEnv* envs, int lane) noexcept nogil:
    return get_state_field(envs, lane, get_wrapper(envs, 0).state_offset)


cdef inline double* get_row(Step* record) noexcept nogil:
    return get_step_field(record, sizeof(Step))


cdef inline unsigned copy_base_states(void* raw_view, Width width) noexcept nogil:
    """Copy the base states to `packed_states`, or back from there if the view is already packed."""
    cdef BaseView* view = <BaseView*>raw_view
    cdef f64x4* packed = <f64x4*>view.packed_states
    cdef f64x4* state = <f64x4*>view.states
    cdef Py_ssize_t vector_stride = view.lane_stride >> 2
    cdef bint is_packed = view.is_packed
    for _ in range(view.envs.count):
        copy_vectors(state if is_packed else packed, packed if is_packed else state, width)
        packed += width.vector_count
        state += vector_stride
    return OK


cdef inline void open_base_view(BaseView* view, VectorEnv* envs) noexcept nogil:
    """Arrange `envs` as the functions of the base environment expect, until `close_base_view`."""
    cdef const Wrapper* wrapper = get_wrapper(envs, 0)
    view.envs = envs
    view.is_mixed = envs.is_mixed
    view.is_packed = False
    envs.is_mixed = True
    if wrapper.base.kind != COMPILED or view.is_mixed:
        return
    if envs.count >= MIN_PACKED_LANE_COUNT and wrapper.state_offset <= MAX_PACKED_STATE_SIZE:
        view.states = envs.states
        view.lane_stride = envs.lane_stride
        dispatch_vector_count(copy_base_states, view, wrapper.state_offset)
        view.is_packed = True
        envs.states = view.packed_states
        envs.lane_stride = wrapper.state_offset
        envs.is_mixed = False


cdef inline void close_base_view(BaseView* view) noexcept nogil:
    view.envs.is_mixed = view.is_mixed
    if view.is_packed:
        dispatch_vector_count(copy_base_states, view, view.envs.lane_stride)
        view.envs.states = view.states
        view.envs.lane_stride = view.lane_stride


cdef int step(VectorEnv* envs, const double* actions) noexcept nogil:
    cdef double* step_counts = get_step_count(envs, 0)
    cdef Py_ssize_t lane_stride = envs.lane_stride
    cdef Py_ssize_t lane
    cdef BaseView view
    for lane in range(envs.count):
        step_counts[lane * lane_stride] += 1
    open_base_view(&view, envs)
    cdef int status = get_wrapper(envs, 0).base.step(envs, actions)
    close_base_view(&view)
    if get_wrapper(envs, 0).is_horizon_terminal:
        for lane in range(envs.count):
            envs.terminated |= <unsigned>(step_counts[lane * lane_stride] == envs.environments[lane].horizon) << lane
    return status


cdef inline int observe_base(VectorEnv* envs, Step** steps, const Layout* layout, unsigned lanes) noexcept nogil:
    """Write the base environment's observations and masks of `lanes` to their step records."""
    cdef const Environment* environment = envs.environments[0]
    cdef const Environment* base = &get_wrapper(envs, 0).base
    cdef bint calls_user_functions = base.has_mask or not base.observes_state
    cdef BaseView view
    cdef Layout base_layout = layout[0]
    base_layout.observation_size = base.observation_size
    if calls_user_functions:
        open_base_view(&view, envs)
    envs.environments[0] = base  # the base reads `observes_state` from lane 0
    cdef int status = base.observe(envs, steps, &base_layout, lanes)
    envs.environments[0] = environment
    if calls_user_functions:
        close_base_view(&view)
    return status


cdef inline void copy_table_row(Step* record, const Layout* layout, Py_ssize_t observation_size) noexcept nogil:
    """Copy into `record` the observation vector and the mask that a table has recorded by reference."""
    cdef Py_ssize_t byte_count = align_to_vector(observation_size * sizeof(double))
    if observation_size:
        memcpy(get_row(record), record.observation_ptr, byte_count)
    if layout.has_mask:
        memcpy(get_record_mask(record, layout), record.observation_ptr + byte_count, layout.action_count)


cdef inline void prepare_rows(
    const Environment* base, Step** steps, const Layout* layout, unsigned lanes
) noexcept nogil:
    """Make each row of `lanes` start with the base's observation, as values, and end with zeros as padding."""
    cdef Py_ssize_t padded_size = round_up4(layout.observation_size)
    cdef bint needs_padding = padded_size > round_up4(base.observation_size)  # the base pads its own vectors
    cdef Step* record
    while lanes:
        record = steps[pop_lowest_bit(&lanes)]
        if needs_padding:
            store(get_row(record) + padded_size - 4, splat(0))
        if base.kind == TABLE:
            copy_table_row(record, layout, base.observation_size)
        if not base.observation_size:
            get_row(record)[0] = record.index


cdef void pad_history(const Layer* layer, const double* row, double* history, Py_ssize_t field_stride) noexcept nogil:
    """Fill `history` with the frame that precedes an episode whose first frame is in `row`."""
    cdef const double* padding = row if layer.padding == NULL else layer.padding
    cdef Py_ssize_t i, frame
    for frame in range(layer.count):
        for i in range(layer.input_size):
            history[(frame * layer.input_size + i) * field_stride] = padding[i]


cdef inline void push_frame(
    double* row, double* history, Py_ssize_t field_stride, int frame_size, Py_ssize_t frame_count, bint is_new
) noexcept nogil:
    """Make the frame in `row` the newest in `history`, and replace `row` with all the frames, oldest first.

    A step can be observed again, for example when its episode resumes, so the frames shift only if it `is_new`.
    """
    cdef Py_ssize_t newest = (frame_count - 1) * frame_size
    cdef const double* source = history + is_new * frame_size * field_stride
    cdef double value
    cdef Py_ssize_t start = 0
    cdef int i
    for i in range(frame_size):
        row[newest + i] = row[i]
    while start < newest:
        for i in range(frame_size):
            value = source[(start + i) * field_stride]
            row[start + i] = value
            history[(start + i) * field_stride] = value
        start += frame_size
    for i in range(frame_size):
        history[(newest + i) * field_stride] = row[newest + i]


cdef inline unsigned stack_frames(void* raw_args, Width frame_width) noexcept nogil:
    cdef LayerArgs args = (<LayerArgs*>raw_args)[0]
    cdef Layer layer = get_wrapper(args.envs, 0).layers[args.layer_index]
    cdef Py_ssize_t field_stride = args.envs.field_stride
    cdef double step_count
    cdef double* history
    cdef double* observed_step_count
    cdef double* row
    cdef int lane
    while args.lanes:
        lane = pop_lowest_bit(&args.lanes)
        row = get_row(args.steps[lane])
        step_count = get_step_count(args.envs, lane)[0]
        observed_step_count = get_state_field(args.envs, lane, layer.state_offset)
        history = observed_step_count + field_stride
        if unlikely(step_count == 0):
            pad_history(&get_wrapper(args.envs, lane).layers[args.layer_index], row, history, field_stride)
        if field_stride == 1:
            push_frame(row, history, 1, frame_width.count, layer.count, observed_step_count[0] != step_count)
        else:
            push_frame(row, history, LANES, frame_width.count, layer.count, observed_step_count[0] != step_count)
        observed_step_count[0] = step_count
    return OK


cdef inline void append_times(LayerArgs args) noexcept nogil:
    cdef const Layer* layer
    cdef double time
    cdef int lane
    while args.lanes:
        lane = pop_lowest_bit(&args.lanes)
        layer = &get_wrapper(args.envs, lane).layers[args.layer_index]
        time = get_step_count(args.envs, lane)[0]
        if layer.count:
            time = <float>(time / layer.count)  # Gymnasium rounds the normalized time to float32.
        get_row(args.steps[lane])[layer.input_size] = time


cdef inline Py_ssize_t to_category(double value, Py_ssize_t category_count) noexcept nogil:
    """Convert `value` to an index. One that is out of range, as in the history from a damaged file, becomes 0."""
    return <Py_ssize_t>value if 0 <= value < category_count else 0


cdef inline void encode_one_hot(const Layer* layer, double* row) noexcept nogil:
    """Replace each category in `row` with its one-hot vector, last first so that no unread one is overwritten."""
    cdef Py_ssize_t i, category
    for i in reversed(range(layer.input_size)):
        category = to_category(row[i], layer.count)
        memset(row + i * layer.count, 0, layer.count * sizeof(double))
        row[i * layer.count + category] = 1


cdef inline int32_t encode_index(const Layer* layer, const double* row) noexcept nogil:
    """Return the state index of the categories in `row`, of which the last varies fastest."""
    cdef Py_ssize_t index = 0
    cdef Py_ssize_t i
    for i in range(layer.input_size):
        index = index * layer.count + to_category(row[i], layer.count)
    return <int32_t>index


cdef inline void encode_categories(LayerArgs args) noexcept nogil:
    cdef const Layer* layer = &get_wrapper(args.envs, 0).layers[args.layer_index]
    cdef Step* record
    while args.lanes:
        record = args.steps[pop_lowest_bit(&args.lanes)]
        if layer.kind == ENCODE_ONE_HOT:
            encode_one_hot(layer, get_row(record))
        else:
            record.index = encode_index(layer, get_row(record))


cdef int observe(VectorEnv* envs, Step** steps, const Layout* layout, unsigned lanes) noexcept nogil:
    cdef const Wrapper* wrapper = get_wrapper(envs, 0)
    cdef const Layer* layer
    cdef LayerArgs args
    cdef int layer_index
    cdef int status = observe_base(envs, steps, layout, lanes)
    if unlikely(status != OK):
        return status
    prepare_rows(&wrapper.base, steps, layout, lanes)
    for layer_index in range(wrapper.layer_count):
        layer = &wrapper.layers[layer_index]
        args = LayerArgs(envs, steps, lanes, layer_index)
        if layer.kind == STACK_FRAMES:
            dispatch_exact_width(stack_frames, &args, layer.input_size)
        elif layer.kind == APPEND_TIME:
            append_times(args)
        else:
            encode_categories(args)
    return OK


cdef list init_vtable(Environment* environment):
    environment.step = step
    environment.observe = observe


vtable_address = export_environment(init_vtable)
