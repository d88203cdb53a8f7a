"""Fast path for `BatchReinforce` with a tabular policy.

It sums the score coefficients by state and action, so π is needed only once per state and batch. Masks may no longer be
available at the end of the batch, so with masks each step adds its full gradient instead, and reads π from the cache of
`cached_table`.
"""

from ..distributions.distribution cimport is_discrete
from ..features.feature_map cimport INDEX
from ..learners.backward_pass cimport ReturnIterator
from ..learners.workspace cimport BATCH_REINFORCE, PassArguments, Workspace
from ..runner.job cimport Job, get_fast_path_address
from ..simd.width cimport Width, dispatch_exact_width
from ..utils.status cimport OK
from .table_steps cimport accumulate_coefficients, accumulate_masked_gradients, get_action_counts


cdef int accumulate_unmasked_episode(Workspace* workspace, ReturnIterator* iterators, int count) noexcept nogil:
    iterators.episode.learner.counters.has_uncentered_counts = True
    accumulate_coefficients(get_action_counts(workspace, iterators.episode.learner), iterators[0])
    return OK


cdef inline unsigned accumulate_masked_for_width(void* operands, Width width) noexcept nogil:
    cdef const PassArguments* arguments = <PassArguments*>operands
    return accumulate_masked_gradients(arguments.workspace, arguments.iterator[0], width)


cdef int accumulate_masked_episode(Workspace* workspace, ReturnIterator* iterators, int count) noexcept nogil:
    cdef PassArguments arguments = PassArguments(workspace, iterators)
    return <int>dispatch_exact_width(accumulate_masked_for_width, &arguments, workspace.policy.column_count)


cdef int install_fast_path(Job* job) noexcept nogil:
    if job.workspace.algorithm.kind != BATCH_REINFORCE or job.workspace.policy.features.kind != INDEX:
        return False
    if not is_discrete(&job.workspace.policy.distribution):
        return False
    if job.runs[0].learner.cache == NULL and job.workspace.layout.has_mask:
        return False
    job.workspace.algorithm.apply_gradients = (
        accumulate_masked_episode if job.workspace.layout.has_mask else accumulate_unmasked_episode
    )
    job.needs_features = False
    return True


vtable_address = get_fast_path_address(install_fast_path)
