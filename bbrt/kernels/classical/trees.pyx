"""Tree ensembles, as bbrt/compiler/primitives/forest.py packs them.

A row becomes one unsigned *key* per column, ordered as its floats are, with NaN at the end that the column names. Every
test is then `key > threshold`, and a step is `position += jump + (key > threshold)`, with no branch. A leaf has no jump
and reads column 0, whose key is zero, so a walk that has arrived stays put. Its threshold holds its weight when there
is one sum to make, and otherwise its row in the table of weights.

Many walks advance together, which hides the latency of their loads: a block of rows down one tree, or one row down a
block of trees. Where a tree's levels are small, a block of rows instead *sweeps* them, testing each node on vectors.
"""
from libc.math cimport NAN, fmax, fmin
from libc.stdint cimport int32_t, int64_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy

from bbrt._kernels cimport Contract, declare, rule
from bbrt.kernels.base.kernel cimport FLOAT32, Call, Failure, Operand, borrow, ceiling_divide, fail, mismatch
from bbrt.kernels.base.simd cimport LANES, is_above_unsigned, is_same, splat_integer, vi

import numpy as np


cdef enum:
    BLOCK = 128     # walks that advance together; the keys of thirty columns then take half of a 32 KB cache
    GROUP = 4       # walks in one turn of the inner loop; the spare ones of the last group are never read
    FEW_ROWS = 12   # fewer than this cannot hide a step's latency, so each goes across the trees
    SHALLOW = 16    # levels that a walk takes between looks at whether all have arrived: most trees need no look

cdef enum:
    AVERAGE, SUM, MIN, MAX

AGGREGATES = {"AVERAGE": AVERAGE, "SUM": SUM, "MIN": MIN, "MAX": MAX}

cdef struct Inputs:
    Operand rows, nodes, trees, sweeps, columns, first_targets, weights, base

cdef struct Parameters:
    int64_t aggregate

cdef struct NarrowNode:
    uint32_t threshold
    uint16_t column
    uint16_t jump

cdef struct WideNode:
    uint64_t threshold
    uint32_t column
    uint32_t jump

cdef struct Tree:  # the deepest come first
    uint32_t root
    uint32_t depth
    uint32_t swept_levels
    uint32_t first_sweep  # the range of `sweeps` that lists the branches on those levels
    uint32_t last_sweep

cdef struct Column:
    uint32_t feature
    uint32_t missing_is_high  # whether NaN has the highest key, or else the lowest

cdef struct Forest:
    # Nodes are data, so `prepare` cannot check them. These two keep every step inside its tables.
    size_t last_node
    size_t column_mask
    Py_ssize_t targets
    Py_ssize_t block  # how many rows the scratch holds
    int aggregate
    bint weights_in_nodes

cdef struct Scratch:
    uint32_t* positions
    double* totals  # [row, target]
    char* keys      # [column, row]

ctypedef fused Node:
    NarrowNode
    WideNode


cdef Failure prepare(Call* call) noexcept nogil:
    cdef const Inputs* inputs = <Inputs*>call.operands
    cdef const Parameters* parameters = <Parameters*>call.parameters
    cdef Forest* forest = <Forest*>call.plan
    cdef Py_ssize_t rows = inputs.rows.shape[0], trees = inputs.trees.shape[0], columns = 1
    forest.targets, forest.aggregate = inputs.base.size, parameters.aggregate
    forest.weights_in_nodes = inputs.weights.size == 0
    if (inputs.nodes.itemsize != inputs.rows.itemsize or inputs.nodes.shape[1] != 2
            or not 0 < inputs.nodes.shape[0] < 0x7fffffff or inputs.trees.shape[1] * 4 != sizeof(Tree)
            or inputs.columns.shape[1] * 4 != sizeof(Column)
            or inputs.first_targets.size != inputs.weights.shape[0]
            or inputs.weights.shape[1] > forest.targets or not AVERAGE <= parameters.aggregate <= MAX
            or forest.weights_in_nodes and (forest.targets != 1 or forest.aggregate > SUM)
            or call.outputs.shape[0] != rows or call.outputs.shape[1] != forest.targets):
        return mismatch()
    while columns <= inputs.columns.shape[0]:
        columns *= 2
    forest.last_node, forest.column_mask = inputs.nodes.shape[0] - 1, columns - 1
    forest.block = 1 if rows < FEW_ROWS else BLOCK
    call.tasks = ceiling_divide(rows, forest.block)
    call.scratch_bytes = BLOCK * 4 + forest.block * (forest.targets * 8 + columns * inputs.rows.itemsize)
    call.nanoseconds = 20 + rows * (3.0 * trees + inputs.columns.shape[0])
    return NULL


cdef inline uint32_t narrow_key(float value, uint32_t missing) noexcept nogil:
    cdef int32_t bits = 0
    value += <float>0  # turns -0 into 0
    memcpy(&bits, &value, 4)
    return <uint32_t>(bits ^ (bits >> 31 | <int32_t>1 << 31)) if value == value else missing


cdef inline uint64_t wide_key(double value, uint64_t missing) noexcept nogil:
    cdef uint64_t bits = 0
    value += 0
    memcpy(&bits, &value, 8)
    return bits ^ (-(bits >> 63) | <uint64_t>1 << 63) if value == value else missing


cdef inline Failure make_keys(const Node* nodes, Call* call, char* keys, Py_ssize_t first_row, Py_ssize_t rows,
                              Py_ssize_t block) noexcept nogil:
    cdef const Inputs* inputs = <Inputs*>call.operands
    cdef const Operand* x = &inputs.rows
    cdef const Column* columns = <const Column*>inputs.columns.data
    cdef float[::1] narrow = borrow(<float*>x.data, x.span)
    cdef double[::1] wide = borrow(<double*>x.data, x.span)
    cdef Py_ssize_t row_stride = x.strides[0], stride = x.strides[1], features = x.shape[1], column, row, at, target
    cdef uint64_t missing
    for row in range(rows):
        if Node is NarrowNode:
            (<uint32_t*>keys)[row] = 0
        else:
            (<uint64_t*>keys)[row] = 0
    for column in range(inputs.columns.shape[0]):
        if columns[column].feature >= features:
            return fail(call, "a tree reads feature {0}, but the input has {1}", columns[column].feature, features)
        at, target = first_row * row_stride + columns[column].feature * stride, (column + 1) * block
        missing = -<uint64_t>(columns[column].missing_is_high != 0)
        for row in range(rows):
            if Node is NarrowNode:
                (<uint32_t*>keys)[target + row] = narrow_key(narrow[at + row * row_stride], <uint32_t>missing)
            else:
                (<uint64_t*>keys)[target + row] = wide_key(wide[at + row * row_stride], missing)
    return NULL


cdef inline void step(const Node* nodes, const Forest* forest, Scratch scratch, Py_ssize_t walks,
                      Py_ssize_t block) noexcept nogil:
    """Takes whole groups of walks down one level. With a block of one row, all the walks read that row."""
    cdef size_t last_node = forest.last_node, column_mask = forest.column_mask, position, at
    cdef uint32_t* positions = scratch.positions
    cdef char* keys = scratch.keys
    cdef Py_ssize_t walk
    while positions < scratch.positions + walks:
        for walk in range(GROUP):
            position = positions[walk]
            at = (nodes[position].column & column_mask) * block + (walk if block > 1 else 0)
            if Node is NarrowNode:
                position += <size_t>nodes[position].jump + ((<uint32_t*>keys)[at] > nodes[position].threshold)
            else:
                position += <size_t>nodes[position].jump + ((<uint64_t*>keys)[at] > nodes[position].threshold)
            positions[walk] = min(position, last_node)
        positions += GROUP
        keys += GROUP * sizeof(nodes.threshold) if block > 1 else 0


cdef inline bint have_arrived(const Node* nodes, const uint32_t* positions, Py_ssize_t walks) noexcept nogil:
    cdef Py_ssize_t walk
    for walk in range(walks):
        if nodes[positions[walk]].jump:
            return False
    return True


cdef inline void sweep(const NarrowNode* nodes, const Forest* forest, const Tree* tree, const uint32_t* branches,
                       Scratch scratch, Py_ssize_t row, int vectors) noexcept nogil:
    """Takes `vectors` vectors of rows from the root through the swept levels. Parents come before their children."""
    cdef vi positions[8]
    cdef vi here, jump, threshold, moves, last_node = splat_integer(forest.last_node)
    cdef const vi* keys
    cdef size_t index, branch
    cdef int vector
    for vector in range(vectors):
        positions[vector] = splat_integer(tree.root)
    for index in range(tree.first_sweep, tree.last_sweep):
        branch = min(<size_t>branches[index], forest.last_node)
        keys = <const vi*>(<uint32_t*>scratch.keys + (nodes[branch].column & forest.column_mask) * BLOCK + row)
        here, jump = splat_integer(branch), splat_integer(nodes[branch].jump)
        threshold = splat_integer(nodes[branch].threshold)
        for vector in range(vectors):
            moves = jump - is_above_unsigned(keys[vector], threshold)
            positions[vector] += is_same(positions[vector], here) & moves
    for vector in range(vectors):
        (<vi*>(scratch.positions + row))[vector] = positions[vector] & ~is_above_unsigned(positions[vector], last_node)


cdef inline double weight_in(const Node* leaf) noexcept nogil:
    if Node is NarrowNode:
        return (<const float*>&leaf.threshold)[0]
    else:
        return (<const double*>&leaf.threshold)[0]


cdef void add_leaves(const Node* nodes, const Call* call, Scratch scratch, Py_ssize_t walks,
                     Py_ssize_t stride) noexcept nogil:
    """Brings each walk's leaf into totals that lie `stride` apart. For MIN and MAX, NaN stands for no weight."""
    cdef const Inputs* inputs = <Inputs*>call.operands
    cdef const Forest* forest = <Forest*>call.plan
    cdef const Operand* table = &inputs.weights
    cdef uint32_t[::1] first_targets = borrow(<uint32_t*>inputs.first_targets.data, table.shape[0])
    cdef size_t width = table.shape[1], last_leaf = table.shape[0] - 1, last_target = forest.targets - width
    cdef size_t leaf, index
    cdef int aggregate = forest.aggregate
    cdef Py_ssize_t walk
    cdef double* totals
    for walk in range(walks):
        leaf = min(<size_t>nodes[scratch.positions[walk]].threshold, last_leaf)
        totals = scratch.totals + walk * stride + min(<size_t>first_targets[leaf], last_target)
        if Node is NarrowNode:
            weights = <const float*>table.data + leaf * width
        else:
            weights = <const double*>table.data + leaf * width
        if aggregate > SUM:
            for index in range(width):
                totals[index] = (fmin if aggregate == MIN else fmax)(totals[index], weights[index])
        elif width == 1:
            totals[0] += weights[0]
        else:
            for index in range(width):
                totals[index] += weights[index]


cdef void walk_rows(const Node* nodes, const Call* call, Scratch scratch, Py_ssize_t rows) noexcept nogil:
    cdef const Inputs* inputs = <Inputs*>call.operands
    cdef const Forest* forest = <Forest*>call.plan
    cdef const uint32_t* branches = <const uint32_t*>inputs.sweeps.data
    cdef const Tree* tree
    cdef Py_ssize_t index, row
    cdef size_t level, first_level, root
    for index in range(inputs.trees.shape[0]):
        tree = <const Tree*>inputs.trees.data + index
        first_level = row = 0
        if Node is NarrowNode:
            if LANES >= 8 and tree.last_sweep <= inputs.sweeps.size:  # four lanes do not pay
                first_level = tree.swept_levels
                while rows - row > 6 * LANES:
                    sweep(nodes, forest, tree, branches, scratch, row, 8)
                    row += 8 * LANES
                while row < rows:
                    sweep(nodes, forest, tree, branches, scratch, row, 2)
                    row += 2 * LANES
        root = min(<size_t>tree.root, forest.last_node)
        for row in range(row, ceiling_divide(rows, GROUP) * GROUP):
            scratch.positions[row] = root
        for level in range(first_level, min(<size_t>tree.depth, forest.last_node)):
            if level and level % SHALLOW == 0 and have_arrived(nodes, scratch.positions, rows):
                break
            step(nodes, forest, scratch, rows, BLOCK)
        if forest.weights_in_nodes:
            for row in range(rows):
                scratch.totals[row] += weight_in(&nodes[scratch.positions[row]])
        else:
            add_leaves(nodes, call, scratch, rows, forest.targets)


cdef void walk_trees(const Node* nodes, const Call* call, Scratch scratch, const Tree* trees,
                     Py_ssize_t count) noexcept nogil:
    cdef const Forest* forest = <Forest*>call.plan
    cdef Py_ssize_t index, walking = count
    cdef size_t level, last_node = forest.last_node
    cdef double even = 0, odd = 0
    for index in range(count):
        scratch.positions[index] = min(<size_t>trees[index].root, last_node)
    for index in range(count, ceiling_divide(count, GROUP) * GROUP):
        scratch.positions[index] = 0
    for level in range(min(<size_t>trees.depth, last_node)):
        while trees[walking - 1].depth <= level:
            walking -= 1
        if level and level % SHALLOW == 0 and have_arrived(nodes, scratch.positions, walking):
            break
        step(nodes, forest, scratch, walking, 1)
    if not forest.weights_in_nodes:
        add_leaves(nodes, call, scratch, count, 0)
        return
    for index in range(count // 2):  # two sums, since one would wait on each addition
        even += weight_in(&nodes[scratch.positions[2 * index]])
        odd += weight_in(&nodes[scratch.positions[2 * index + 1]])
    if count % 2:
        even += weight_in(&nodes[scratch.positions[count - 1]])
    scratch.totals[0] += even + odd


cdef void write_totals(const Call* call, const double* totals, Py_ssize_t first_row, Py_ssize_t rows) noexcept nogil:
    cdef const Inputs* inputs = <Inputs*>call.operands
    cdef const Forest* forest = <Forest*>call.plan
    cdef double[::1] base = borrow(<double*>inputs.base.data, forest.targets)
    cdef Py_ssize_t row, target, at
    cdef double total
    for row in range(rows):
        for target in range(forest.targets):
            total, at = totals[row * forest.targets + target], (first_row + row) * forest.targets + target
            if forest.aggregate == AVERAGE:
                total /= max(inputs.trees.shape[0], 1)
            elif forest.aggregate > SUM and total != total:
                total = 0
            if call.outputs.type == FLOAT32:
                (<float*>call.outputs.data)[at] = <float>(total + base[target])
            else:
                (<double*>call.outputs.data)[at] = total + base[target]


cdef Failure run_block(const Node* nodes, Call* call, Scratch scratch, Py_ssize_t first_row) noexcept nogil:
    cdef const Inputs* inputs = <Inputs*>call.operands
    cdef const Forest* forest = <Forest*>call.plan
    cdef const Tree* trees = <const Tree*>inputs.trees.data
    cdef Py_ssize_t rows = min(forest.block, call.outputs.shape[0] - first_row), count = inputs.trees.shape[0]
    cdef Py_ssize_t index
    cdef Failure failure
    if forest.block == 1:
        failure = make_keys(nodes, call, scratch.keys, first_row, 1, 1)
    else:
        failure = make_keys(nodes, call, scratch.keys, first_row, rows, BLOCK)
    if failure != NULL:
        return failure
    for index in range(rows * forest.targets):
        scratch.totals[index] = NAN if forest.aggregate > SUM else 0
    if forest.block == 1:
        for index in range(ceiling_divide(count, BLOCK)):
            walk_trees(nodes, call, scratch, trees + index * BLOCK, min(<Py_ssize_t>BLOCK, count - index * BLOCK))
    else:
        walk_rows(nodes, call, scratch, rows)
    write_totals(call, scratch.totals, first_row, rows)
    return NULL


cdef Failure run(Call* call, Py_ssize_t begin, Py_ssize_t end, char* memory) noexcept nogil:
    cdef const Inputs* inputs = <Inputs*>call.operands
    cdef const Forest* forest = <Forest*>call.plan
    cdef Scratch scratch
    cdef Failure failure = NULL
    scratch.positions = <uint32_t*>memory
    scratch.totals = <double*>(scratch.positions + BLOCK)
    scratch.keys = <char*>(scratch.totals + forest.block * forest.targets)
    while begin < end and failure == NULL:
        if inputs.rows.type == FLOAT32:
            failure = run_block(<const NarrowNode*>inputs.nodes.data, call, scratch, begin * forest.block)
        else:
            failure = run_block(<const WideNode*>inputs.nodes.data, call, scratch, begin * forest.block)
        begin += 1
    return failure


def table_types():
    """The NumPy types of a narrow node, a wide node, a tree and a column, for the compiler to fill in by name."""
    cdef NarrowNode narrow
    cdef WideNode wide
    cdef Tree tree
    cdef Column column
    items = <NarrowNode[:1]>&narrow, <WideNode[:1]>&wide, <Tree[:1]>&tree, <Column[:1]>&column
    return [np.asarray(item).dtype for item in items]


cdef Inputs INPUTS
cdef Parameters PARAMETERS
declare("trees.ensemble", prepare, run, sizeof(Forest), Contract(
    inputs=[rule(INPUTS.rows, "float32|float64:strided:2"), rule(INPUTS.nodes, "uint32|uint64:dense:2"),
            rule(INPUTS.trees, "uint32:dense:2"), rule(INPUTS.sweeps, "uint32:dense:1"),
            rule(INPUTS.columns, "uint32:dense:2"), rule(INPUTS.first_targets, "uint32:dense:1"),
            rule(INPUTS.weights, "same:dense:2"), rule(INPUTS.base, "float64:dense:1")],
    outputs="float32|float64:dense:2", parameters=PARAMETERS))
