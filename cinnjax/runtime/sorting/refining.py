"""Orders each run of sorted words that differ only in their positions, by the next digit of their keys.

A word has its position in its low `bits`. For each of `count` further digits, `digits` has a row of words in
the original order.
"""

SOURCE = """
define void @cinnjax_refine(ptr %sort, ptr %data, i64 %length, ptr %digits, i64 %count, i64 %bits) {
  call void @refine(ptr %sort, ptr %data, i64 %length, i64 %length, ptr %digits, i64 %count, i64 %bits)
  ret void
}

define internal void @refine(
    ptr %sort, ptr %data, i64 %size, i64 %length, ptr %digits, i64 %count, i64 %bits) {
entry:
  %positions = shl i64 1, %bits
  %mask = sub i64 %positions, 1
  %further = getelementptr i64, ptr %digits, i64 %length
  %fewer = sub i64 %count, 1
  %any = icmp sgt i64 %count, 0
  br i1 %any, label %run, label %done
run:
  %start = phi i64 [0, %entry], [%stop, %next]
  %first.at = getelementptr i64, ptr %data, i64 %start
  %first = load i64, ptr %first.at
  br label %extend
extend:
  %last = phi i64 [%start, %run], [%stop, %compare]
  %stop = add i64 %last, 1
  %more = icmp slt i64 %stop, %size
  br i1 %more, label %compare, label %ended
compare:
  %other.at = getelementptr i64, ptr %data, i64 %stop
  %other = load i64, ptr %other.at
  %difference = xor i64 %first, %other
  %ties = icmp ult i64 %difference, %positions
  br i1 %ties, label %extend, label %ended
ended:
  %is.alone = icmp eq i64 %last, %start
  br i1 %is.alone, label %next, label %fetch
fetch:
  %n = phi i64 [%start, %ended], [%n.next, %fetch]
  %before = phi i64 [-9223372036854775808, %ended], [%new, %fetch]
  %rose = phi i1 [true, %ended], [%rises, %fetch]
  %word.at = getelementptr i64, ptr %data, i64 %n
  %word = load i64, ptr %word.at
  %position = and i64 %word, %mask
  %new.at = getelementptr i64, ptr %digits, i64 %position
  %new = load i64, ptr %new.at
  store i64 %new, ptr %word.at
  %is.above = icmp sge i64 %new, %before
  %rises = and i1 %rose, %is.above
  %n.next = add i64 %n, 1
  %goes.on = icmp slt i64 %n.next, %stop
  br i1 %goes.on, label %fetch, label %fetched
fetched:
  ; Equal keys, the usual cause of a tie, are in order already.
  %tied = sub i64 %stop, %start
  br i1 %rises, label %deeper, label %order
order:
  call void %sort(ptr %first.at, i64 %tied, ptr null)
  br label %deeper
deeper:
  call void @refine(ptr %sort, ptr %first.at, i64 %tied, i64 %length, ptr %further, i64 %fewer, i64 %bits)
  br label %next
next:
  br i1 %more, label %run, label %done
done:
  ret void
}
"""
