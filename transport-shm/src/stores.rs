//! Whether a payload goes into the ring through the cache, or is streamed past it.
//!
//! The cache is usually faster. But on some CPUs, such as Zen 4, taking lines back from the
//! consumer's core is ten times slower than writing to memory. That depends on where the two cores
//! are, which a virtual machine cannot ask, so now and then the producer times both ways.

use weftlink_transport::copy;

use crate::ring::MAX_PAYLOAD;

/// Shorter payloads never make up for the wait until memory has them.
pub(crate) const SHORTEST: usize = 512;
/// Each power of two has its own choice.
const SIZES: usize = (MAX_PAYLOAD.ilog2() + 1 - SHORTEST.ilog2()) as usize;
/// The payloads from one trial to the next. It is prime, or trials could all fall on the same
/// fragments of a repeated message, and some of those go to lines that the consumer no longer has.
const PERIOD: u16 = 1009;
/// Streaming ends after this many lost trials in a row. To end it wrongly costs far more than to go on.
const LOSSES: u8 = 3;
/// The payloads before the first trial, whose pages are new.
const WARM_UP: u16 = 32;
/// A trial times this many payloads each way. They follow each other, or the CPU's prefetching for
/// one way would be paid for by the other.
const SAMPLES: usize = 3;
/// How many times faster streaming must be, for the consumer then has to read from memory.
const MARGIN: f32 = 2.0;
/// Most of what a short payload costs is the producer's wait, which the consumer is spared.
const SHORT_MARGIN: f32 = 1.3;
const SHORT: usize = 2 << 10;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    Cached,
    Streamed,
}

/// For payloads of about one length.
#[derive(Default)]
struct Choice {
    /// Payloads are streamed until this is zero.
    losses_left: u8,
    /// The payloads so far in this period.
    count: u16,
    /// The ticks for each byte in the latest trial, cached and then streamed.
    costs: [[f32; SAMPLES]; 2],
}

impl Choice {
    #[inline(always)]
    fn way(&self) -> Way {
        if self.losses_left > 0 { Way::Streamed } else { Way::Cached }
    }

    /// Has a payload written, by `timed` if it is part of a trial. That gives the ticks which it took.
    #[inline(always)]
    fn write(&mut self, len: usize, untimed: impl FnOnce(Way), timed: impl FnOnce(Way) -> u64) {
        let step = usize::from(self.count.wrapping_sub(WARM_UP));
        self.count = (self.count + 1) % PERIOD;
        if step >= 2 * SAMPLES {
            return untimed(self.way());
        }
        let way = if step < SAMPLES { Way::Cached } else { Way::Streamed };
        self.costs[way as usize][step % SAMPLES] = timed(way) as f32 / len as f32;
        if step == 2 * SAMPLES - 1 {
            let [cached, streamed] = self.costs.map(median);
            let margin = if len < SHORT { SHORT_MARGIN } else { MARGIN };
            let has_won = margin * streamed < cached;
            self.losses_left = if has_won { LOSSES } else { self.losses_left.saturating_sub(1) };
        }
    }
}

/// An interrupt may spoil one sample.
fn median([first, second, third]: [f32; SAMPLES]) -> f32 {
    first.min(second).max(first.max(second).min(third))
}

#[derive(Default)]
pub(crate) struct Stores([Choice; SIZES]);

impl Stores {
    /// # Safety
    /// `target` starts a cache line, and nobody else is using the lines that the payload needs
    /// there. The payload is at most `MAX_PAYLOAD`.
    #[inline(always)]
    pub(crate) unsafe fn write(&mut self, payload: &[u8], target: *mut u8) {
        // SAFETY: the caller's promise.
        let write = |way| unsafe {
            match way {
                Way::Cached => copy::bytes(payload.as_ptr(), target, payload.len()),
                Way::Streamed => cpu::stream(payload, target),
            }
        };
        if !cpu::CAN_STREAM || payload.len() < SHORTEST {
            return write(Way::Cached);
        }
        let timed = |way| {
            let start = cpu::ticks();
            write(way);
            cpu::ticks().wrapping_sub(start)
        };
        self.0[(payload.len() / SHORTEST).ilog2() as usize].write(payload.len(), write, timed);
    }
}

#[cfg(all(target_arch = "x86_64", not(miri)))]
mod cpu {
    use std::arch::x86_64::{
        __m128i, _mm_lfence, _mm_loadu_si128, _mm_mfence, _mm_sfence, _mm_stream_si128, _rdtsc,
    };

    pub(super) const CAN_STREAM: bool = true;

    /// The time once all earlier stores are done.
    pub(super) fn ticks() -> u64 {
        // SAFETY: every x86-64 CPU has these.
        unsafe {
            _mm_mfence();
            _mm_lfence();
            _rdtsc()
        }
    }

    /// Fills the last line with zeros, since memory takes a part of one slowly.
    ///
    /// # Safety
    /// As for [`Stores::write`](super::Stores::write).
    pub(super) unsafe fn stream(payload: &[u8], target: *mut u8) {
        let stream_line = |index: usize, line: &[u8; 64]| {
            for part in 0..4 {
                // SAFETY: the target is aligned, and has this line.
                unsafe {
                    let bytes = _mm_loadu_si128(line.as_ptr().cast::<__m128i>().add(part));
                    _mm_stream_si128(target.cast::<__m128i>().add(4 * index + part), bytes);
                }
            }
        };
        let (lines, rest) = payload.as_chunks();
        lines.iter().enumerate().for_each(|(index, line)| stream_line(index, line));
        if !rest.is_empty() {
            let mut last = [0; 64];
            last[..rest.len()].copy_from_slice(rest);
            stream_line(lines.len(), &last);
        }
        // SAFETY: every x86-64 CPU has it. Without it, the store that publishes these could pass them.
        unsafe { _mm_sfence() };
    }
}

#[cfg(not(all(target_arch = "x86_64", not(miri))))]
mod cpu {
    pub(super) const CAN_STREAM: bool = false;

    pub(super) fn ticks() -> u64 {
        0
    }

    pub(super) unsafe fn stream(payload: &[u8], target: *mut u8) {
        // SAFETY: the caller's promise.
        unsafe { target.copy_from_nonoverlapping(payload.as_ptr(), payload.len()) };
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    const PAGE: usize = 4 << 10;

    /// Writes one period's payloads, of which the timed ones take these ticks, and counts the streamed.
    fn streamed_in_a_period(choice: &mut Choice, len: usize, ticks: [[u64; SAMPLES]; 2]) -> usize {
        let (streamed, mut ticks) = (std::cell::Cell::new(0), ticks.map(IntoIterator::into_iter));
        let write = |way| streamed.set(streamed.get() + usize::from(way == Way::Streamed));
        for _ in 0..PERIOD {
            choice.write(len, write, |way| {
                write(way);
                ticks[way as usize].next().unwrap()
            });
        }
        assert!(ticks.iter().all(|left| left.len() == 0));
        streamed.get()
    }

    #[test]
    fn streaming_starts_at_its_first_win_and_ends_at_its_third_loss_in_a_row() {
        let (apart, close) = ([[6000; 3], [900; 3]], [[1500; 3], [900; 3]]);
        let mut choice = Choice::default();
        let streamed = [close, apart, close, close, apart, close, close, close, close]
            .map(|ticks| streamed_in_a_period(&mut choice, PAGE, ticks));
        assert_eq!(streamed, [3, 974, 1006, 1006, 1006, 1006, 1006, 35, 3]);
    }

    #[test]
    fn a_short_payload_needs_less_of_a_gain() {
        for (len, way) in [(SHORT - 1, Way::Streamed), (SHORT, Way::Cached)] {
            let mut choice = Choice::default();
            streamed_in_a_period(&mut choice, len, [[1200; 3], [800; 3]]);
            assert_eq!(choice.way(), way);
        }
    }

    #[test]
    fn one_interrupted_sample_changes_nothing() {
        for (cached, way) in [(1000, Way::Cached), (6000, Way::Streamed)] {
            for spoilt in 0..2 * SAMPLES {
                let (mut choice, mut ticks) = (Choice::default(), [[cached; 3], [900; 3]]);
                ticks.as_flattened_mut()[spoilt] = 1 << 20;
                streamed_in_a_period(&mut choice, PAGE, ticks);
                assert_eq!(choice.way(), way);
            }
        }
    }

    #[test]
    fn either_way_writes_the_payload_and_nothing_beyond_its_last_line() {
        #[repr(align(64))]
        struct Lines([u8; MAX_PAYLOAD + 64]);

        let source = Vec::from_iter((0..=MAX_PAYLOAD).map(|index| (index % 250 + 1) as u8));
        let lens = (SHORTEST - 1..SHORTEST + 66).chain([PAGE + 1, MAX_PAYLOAD - 1, MAX_PAYLOAD]);
        for (len, way) in lens.flat_map(|len| [(len, Way::Cached), (len, Way::Streamed)]) {
            let (mut stores, mut target) = (Stores::default(), Lines([0xff; _]));
            stores
                .0
                .iter_mut()
                .for_each(|choice| choice.losses_left = (way == Way::Streamed).into());
            // SAFETY: the target is aligned, and longer than any payload.
            unsafe { stores.write(&source[1..=len], target.0.as_mut_ptr()) };
            assert!(target.0[..len] == source[1..=len], "{len} bytes, {way:?}");
            assert_eq!(target.0[len.next_multiple_of(64)..][..64], [0xff; 64]);
        }
    }
}
