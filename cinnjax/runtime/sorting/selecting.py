"""Puts in order only the ranks in some windows, each a start and a stop."""

from __future__ import annotations

from cinnjax.policy.sorting import SHORT_RANGE

# A pivot comes from a sample of one element in so many, within these bounds. More cut closer to the ranks.
_SAMPLED, _LEAST_SAMPLE, _MOST_SAMPLE = 64, 16, 1024

# Data that defeats so many pivots in a row is sorted instead.
_TRIES = 12

_COMMON = """
define internal i64 @clamp(i64 %x, i64 %low, i64 %high) alwaysinline {
  %raised = call i64 @llvm.smax.i64(i64 %x, i64 %low)
  %lowered = call i64 @llvm.smin.i64(i64 %raised, i64 %high)
  ret i64 %lowered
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


def source() -> str:
    return _COMMON + _select("i32") + _select("i64")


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
