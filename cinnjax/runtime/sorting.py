"""Two routines in LLVM IR that build on a library's sort of signed integers, `sort(start, count, null)`.

    cinnjax_sort_i32(pool, sort, data, spare, length)       sorts pieces on several threads, and merges them
    cinnjax_select_i32(sort, data, length, windows, count)  puts only some ranks in their places

Their loops and slices depend on the data and on the threads, which the loop IR cannot express. What they
leave at the wanted ranks depends on neither.
"""

from __future__ import annotations

import functools

from cinnjax.policy.sorting import LEAST_PIECE, SHORT_RANGE

EXPORTS = tuple(f"cinnjax_{name}_i{bits}" for name in ("sort", "select") for bits in (32, 64))

# A merge is cut into tasks of so many results. Each step waits for the last one's loads, so a task runs
# several streams at once.
_SEGMENT, _STREAMS = 4096, 4

# A pivot comes from a sample of one element in so many, within these bounds. More cut closer to the ranks.
_SAMPLED, _LEAST_SAMPLE, _MOST_SAMPLE = 64, 16, 1024

# Data that defeats so many pivots in a row is sorted instead.
_TRIES = 12

_COMMON = """
; The library's sort, the source, the target, their length, and the length of a sorted run.
%Job = type { ptr, ptr, ptr, i64, i64 }

declare void @cinnjax_parallel(ptr, ptr, ptr, i64, i64)
declare i64 @cinnjax_seats(ptr)

define internal i64 @clamp(i64 %x, i64 %low, i64 %high) alwaysinline {
  %raised = call i64 @llvm.smax.i64(i64 %x, i64 %low)
  %lowered = call i64 @llvm.smin.i64(i64 %raised, i64 %high)
  ret i64 %lowered
}

define internal i64 @divide_up(i64 %x, i64 %divisor) alwaysinline {
  %sum = add i64 %x, %divisor
  %last = sub i64 %sum, 1
  %quotient = udiv i64 %last, %divisor
  ret i64 %quotient
}

; Of the ranks from `low` to `high`: how many are in the windows, and the widest gap that is in none.
define internal { i64, i64, i64 } @survey(ptr %windows, i64 %count, i64 %low, i64 %high) {
entry:
  br label %window
window:
  ; An empty window at the end of the array closes the last gap.
  %n = phi i64 [0, %entry], [%n.next, %window]
  %from = phi i64 [%low, %entry], [%stop, %window]
  %wanted = phi i64 [0, %entry], [%wanted.next, %window]
  %best.from = phi i64 [%low, %entry], [%best.from.next, %window]
  %best.to = phi i64 [%low, %entry], [%best.to.next, %window]
  %at = getelementptr [2 x i64], ptr %windows, i64 %n
  %bounds = load [2 x i64], ptr %at
  %given.start = extractvalue [2 x i64] %bounds, 0
  %given.stop = extractvalue [2 x i64] %bounds, 1
  %start = call i64 @clamp(i64 %given.start, i64 %low, i64 %high)
  %stop = call i64 @clamp(i64 %given.stop, i64 %low, i64 %high)
  %size = sub i64 %stop, %start
  %wanted.next = add i64 %wanted, %size
  %gap = sub i64 %start, %from
  %best = sub i64 %best.to, %best.from
  %is.wider = icmp sgt i64 %gap, %best
  %best.from.next = select i1 %is.wider, i64 %from, i64 %best.from
  %best.to.next = select i1 %is.wider, i64 %start, i64 %best.to
  %n.next = add i64 %n, 1
  %more = icmp slt i64 %n.next, %count
  br i1 %more, label %window, label %done
done:
  %one = insertvalue { i64, i64, i64 } poison, i64 %wanted.next, 0
  %two = insertvalue { i64, i64, i64 } %one, i64 %best.from.next, 1
  %all = insertvalue { i64, i64, i64 } %two, i64 %best.to.next, 2
  ret { i64, i64, i64 } %all
}
"""


@functools.cache
def source() -> str:
    """The module that defines `EXPORTS`."""
    return _COMMON + "".join(part(f"i{bits}") for bits in (32, 64) for part in (_sort, _merge, _select))


def _sort(word: str) -> str:
    return f"""
define void @cinnjax_sort_{word}(ptr %pool, ptr %sort, ptr %data, ptr %spare, i64 %length) {{
entry:
  %job = alloca %Job
  %seats = call i64 @cinnjax_seats(ptr %pool)
  %most = udiv i64 %length, {LEAST_PIECE}
  %workers = call i64 @llvm.smin.i64(i64 %seats, i64 %most)
  %is.shared = icmp sgt i64 %workers, 1
  br i1 %is.shared, label %pieces, label %alone
alone:
  call void %sort(ptr %data, i64 %length, ptr null)
  ret void
pieces:
  %segments = call i64 @divide_up(i64 %length, i64 {_SEGMENT})
  %each = call i64 @divide_up(i64 %segments, i64 %workers)
  %piece = mul i64 %each, {_SEGMENT}
  %count = call i64 @divide_up(i64 %length, i64 %piece)
  ; Each round of merges changes arrays, and the last must end in `data`.
  %last = sub i64 %count, 1
  %zeros = call i64 @llvm.ctlz.i64(i64 %last, i1 false)
  %is.odd = trunc i64 %zeros to i1
  %first = select i1 %is.odd, ptr %spare, ptr %data
  %second = select i1 %is.odd, ptr %data, ptr %spare
  call void @describe_{word}(ptr %job, ptr %sort, ptr %data, ptr %first, i64 %length, i64 %piece)
  call void @cinnjax_parallel(ptr %pool, ptr @piece_{word}, ptr %job, i64 %count, i64 %workers)
  br label %round
round:
  %run = phi i64 [%piece, %pieces], [%run.next, %round]
  %from = phi ptr [%first, %pieces], [%to, %round]
  %to = phi ptr [%second, %pieces], [%from, %round]
  call void @describe_{word}(ptr %job, ptr %sort, ptr %from, ptr %to, i64 %length, i64 %run)
  call void @cinnjax_parallel(ptr %pool, ptr @merge_{word}, ptr %job, i64 %segments, i64 %workers)
  %run.next = shl i64 %run, 1
  %more = icmp slt i64 %run.next, %length
  br i1 %more, label %round, label %done
done:
  ret void
}}

define internal void @describe_{word}(ptr %at, ptr %sort, ptr %from, ptr %to, i64 %length, i64 %run) {{
  %one = insertvalue %Job poison, ptr %sort, 0
  %two = insertvalue %Job %one, ptr %from, 1
  %three = insertvalue %Job %two, ptr %to, 2
  %four = insertvalue %Job %three, i64 %length, 3
  %job = insertvalue %Job %four, i64 %run, 4
  store %Job %job, ptr %at
  ret void
}}

define internal void @piece_{word}(ptr %job.at, i64 %chunk, i64 %worker) {{
{_UNPACK}
  %start = mul i64 %chunk, %run
  %rest = sub i64 %length, %start
  %count = call i64 @llvm.smin.i64(i64 %rest, i64 %run)
  %source = getelementptr {word}, ptr %from, i64 %start
  %target = getelementptr {word}, ptr %to, i64 %start
  %bytes = mul i64 %count, {int(word[1:]) // 8}
  call void @llvm.memmove.p0.p0.i64(ptr %target, ptr %source, i64 %bytes, i1 false)
  call void %sort(ptr %target, i64 %count, ptr null)
  ret void
}}
"""


_UNPACK = "  %job = load %Job, ptr %job.at\n" + "\n".join(
    f"  %{name} = extractvalue %Job %job, {n}" for n, name in enumerate("sort from to length run".split())
)


def _merge(word: str) -> str:
    """Each stream finds by bisection where it starts in the two runs. The last may overlap the one before."""

    def each(lines: str) -> str:
        return "\n".join(lines.strip("\n").replace("#", str(n)) for n in range(_STREAMS))

    starts = f"""
  %even.# = mul i64 %steps, #
  %wished.# = add i64 %first, %even.#
  %rank.# = call i64 @llvm.smin.i64(i64 %wished.#, i64 %latest)
  %taken.# = call i64 @split_{word}(ptr %a, i64 %a.count, ptr %b, i64 %b.count, i64 %rank.#)
  %others.# = sub i64 %rank.#, %taken.#
  %a.start.# = getelementptr {word}, ptr %a, i64 %taken.#
  %b.start.# = getelementptr {word}, ptr %b, i64 %others.#
  %out.# = getelementptr {word}, ptr %out, i64 %rank.#
"""
    carried = """
  %a.# = phi ptr [%a.start.#, %entry], [%a.next.#, %step]
  %b.# = phi ptr [%b.start.#, %entry], [%b.next.#, %step]
"""
    # Past the end of the first run lies the second. Past the end of that, the first is read instead.
    step = f"""
  %a.has.# = icmp ult ptr %a.#, %b
  %b.has.# = icmp ult ptr %b.#, %end
  %b.safe.# = select i1 %b.has.#, ptr %b.#, ptr %a.#, !unpredictable !{{}}
  %x.# = load {word}, ptr %a.#
  %y.# = load {word}, ptr %b.safe.#
  %before.# = icmp sle {word} %x.#, %y.#
  %takes.a.# = and i1 %a.has.#, %before.#
  %value.# = select i1 %takes.a.#, {word} %x.#, {word} %y.#, !unpredictable !{{}}
  %place.# = getelementptr {word}, ptr %out.#, i64 %t
  store {word} %value.#, ptr %place.#
  %a.step.# = zext i1 %takes.a.# to i64
  %b.step.# = xor i64 %a.step.#, 1
  %a.next.# = getelementptr {word}, ptr %a.#, i64 %a.step.#
  %b.next.# = getelementptr {word}, ptr %b.#, i64 %b.step.#
"""
    return f"""
define internal void @merge_{word}(ptr %job.at, i64 %chunk, i64 %worker) {{
entry:
{_UNPACK}
  %position = mul i64 %chunk, {_SEGMENT}
  %pair = shl i64 %run, 1
  %first = urem i64 %position, %pair
  %base = sub i64 %position, %first
  %rest = sub i64 %length, %base
  %both = call i64 @llvm.smin.i64(i64 %rest, i64 %pair)
  %a.count = call i64 @llvm.smin.i64(i64 %both, i64 %run)
  %b.count = sub i64 %both, %a.count
  %a = getelementptr {word}, ptr %from, i64 %base
  %b = getelementptr {word}, ptr %a, i64 %a.count
  %end = getelementptr {word}, ptr %a, i64 %both
  %out = getelementptr {word}, ptr %to, i64 %base
  %left = sub i64 %both, %first
  %count = call i64 @llvm.smin.i64(i64 %left, i64 {_SEGMENT})
  %steps = call i64 @divide_up(i64 %count, i64 {_STREAMS})
  %stop = add i64 %first, %count
  %latest = sub i64 %stop, %steps
{each(starts)}
  br label %step
step:
  %t = phi i64 [0, %entry], [%t.next, %step]
{each(carried)}
{each(step)}
  %t.next = add i64 %t, 1
  %more = icmp slt i64 %t.next, %steps
  br i1 %more, label %step, label %done
done:
  ret void
}}

; How many of the first `rank` results come from `a`.
define internal i64 @split_{word}(ptr %a, i64 %a.count, ptr %b, i64 %b.count, i64 %rank) {{
entry:
  %beyond = sub i64 %rank, %b.count
  %least = call i64 @llvm.smax.i64(i64 %beyond, i64 0)
  %most = call i64 @llvm.smin.i64(i64 %rank, i64 %a.count)
  br label %test
test:
  %low = phi i64 [%least, %entry], [%low.next, %halve]
  %high = phi i64 [%most, %entry], [%high.next, %halve]
  %is.open = icmp slt i64 %low, %high
  br i1 %is.open, label %halve, label %done
halve:
  %sum = add i64 %low, %high
  %middle = lshr i64 %sum, 1
  %after = add i64 %middle, 1
  %other = sub i64 %rank, %after
  %x.at = getelementptr {word}, ptr %a, i64 %middle
  %y.at = getelementptr {word}, ptr %b, i64 %other
  %x = load {word}, ptr %x.at
  %y = load {word}, ptr %y.at
  %is.taken = icmp sle {word} %x, %y
  %low.next = select i1 %is.taken, i64 %after, i64 %low
  %high.next = select i1 %is.taken, i64 %high, i64 %middle
  br label %test
done:
  ret i64 %low
}}
"""


def _select(word: str) -> str:
    """Quickselect with Floyd and Rivest's pivots, which aim just outside the ranks that are wanted."""
    given = "ptr %sort, ptr %data, ptr %windows, i64 %count"
    return f"""
define void @cinnjax_select_{word}(ptr %sort, ptr %data, i64 %length, ptr %windows, i64 %count) {{
  call void @narrow_{word}({given}, i64 0, i64 %length, i64 {_TRIES})
  ret void
}}

define internal void @narrow_{word}({given}, i64 %low, i64 %high, i64 %tries) {{
entry:
  %start = getelementptr {word}, ptr %data, i64 %low
  %size = sub i64 %high, %low
  %survey = call {{ i64, i64, i64 }} @survey(ptr %windows, i64 %count, i64 %low, i64 %high)
  %wanted = extractvalue {{ i64, i64, i64 }} %survey, 0
  %is.wanted = icmp sgt i64 %wanted, 0
  br i1 %is.wanted, label %weigh, label %done
weigh:
  %unwanted = sub i64 %size, %wanted
  %enough = call i64 @llvm.smax.i64(i64 %wanted, i64 {SHORT_RANGE})
  %pays = icmp sgt i64 %unwanted, %enough
  %may.try = icmp sgt i64 %tries, 0
  %cuts = and i1 %pays, %may.try
  br i1 %cuts, label %cut, label %whole
whole:
  call void %sort(ptr %start, i64 %size, ptr null)
  ret void
cut:
  ; The end of the widest gap that is nearer to the middle.
  %from = extractvalue {{ i64, i64, i64 }} %survey, 1
  %to = extractvalue {{ i64, i64, i64 }} %survey, 2
  %below = sub i64 %from, %low
  %above = sub i64 %high, %to
  %is.at.start = icmp sgt i64 %below, %above
  %edge = select i1 %is.at.start, i64 %from, i64 %to
  %inwards = select i1 %is.at.start, i64 1, i64 -1
  %rank = sub i64 %edge, %low
  %pivot = call {word} @pivot_{word}(ptr %sort, ptr %start, i64 %size, i64 %rank, i64 %inwards)
  %fewer = sub i64 %tries, 1
  %front = call i64 @partition_sle_{word}(ptr %start, i64 %size, {word} %pivot)
  %is.greatest = icmp eq i64 %front, %size
  br i1 %is.greatest, label %equals, label %sides
equals:
  ; What equals the greatest element is then in its place.
  %less = call i64 @partition_slt_{word}(ptr %start, i64 %size, {word} %pivot)
  %end = add i64 %low, %less
  call void @narrow_{word}({given}, i64 %low, i64 %end, i64 %fewer)
  ret void
sides:
  %middle = add i64 %low, %front
  call void @narrow_{word}({given}, i64 %low, i64 %middle, i64 %fewer)
  call void @narrow_{word}({given}, i64 %middle, i64 %high, i64 %fewer)
  br label %done
done:
  ret void
}}

; An element whose rank is likely to lie a little to one `side` of `rank`.
define internal {word} @pivot_{word}(ptr %sort, ptr %data, i64 %size, i64 %rank, i64 %side) noinline {{
entry:
  %sample = alloca [{_MOST_SAMPLE} x {word}], align 64
  %share = udiv i64 %size, {_SAMPLED}
  %count = call i64 @clamp(i64 %share, i64 {_LEAST_SAMPLE}, i64 {_MOST_SAMPLE})
  %stride = udiv i64 %size, %count
  br label %draw
draw:
  %n = phi i64 [0, %entry], [%n.next, %draw]
  %offset = mul i64 %n, %stride
  %source = getelementptr {word}, ptr %data, i64 %offset
  %target = getelementptr {word}, ptr %sample, i64 %n
  %x = load {word}, ptr %source
  store {word} %x, ptr %target
  %n.next = add i64 %n, 1
  %more = icmp slt i64 %n.next, %count
  br i1 %more, label %draw, label %choose
choose:
  call void %sort(ptr %sample, i64 %count, ptr null)
  %scaled = mul i64 %rank, %count
  %expected = udiv i64 %scaled, %size
  ; The rank in the sample scatters by at most half the root of its size.
  %real = uitofp i64 %count to float
  %root = call float @llvm.sqrt.f32(float %real)
  %spread = fmul float %root, 0.75
  %margin = fptoui float %spread to i64
  %shift = mul i64 %margin, %side
  %aimed = add i64 %expected, %shift
  %last = sub i64 %count, 1
  %chosen = call i64 @clamp(i64 %aimed, i64 0, i64 %last)
  %at = getelementptr {word}, ptr %sample, i64 %chosen
  %pivot = load {word}, ptr %at
  ret {word} %pivot
}}
{_partition(word, "sle")}{_partition(word, "slt")}"""


def _partition(word: str, comparison: str) -> str:
    """Moves the elements that compare so with the pivot to the front, with no branch, and counts them."""
    return f"""
define internal i64 @partition_{comparison}_{word}(ptr %data, i64 %size, {word} %pivot) {{
entry:
  br label %step
step:
  %n = phi i64 [0, %entry], [%n.next, %step]
  %front = phi i64 [0, %entry], [%front.next, %step]
  %here = getelementptr {word}, ptr %data, i64 %n
  %there = getelementptr {word}, ptr %data, i64 %front
  %x = load {word}, ptr %here
  %y = load {word}, ptr %there
  store {word} %y, ptr %here
  store {word} %x, ptr %there
  %belongs = icmp {comparison} {word} %x, %pivot
  %grown = zext i1 %belongs to i64
  %front.next = add i64 %front, %grown
  %n.next = add i64 %n, 1
  %more = icmp slt i64 %n.next, %size
  br i1 %more, label %step, label %done
done:
  ret i64 %front.next
}}
"""
