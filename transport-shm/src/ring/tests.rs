use super::*;

impl Ring {
    #[cfg(loom)]
    pub(crate) fn boxed() -> Box<Self> {
        let slots = Default::default();
        Box::new(Self { consumed: Padded::default(), slots, data: Bytes::default() })
    }

    #[cfg(not(loom))]
    pub(crate) fn boxed() -> Box<Self> {
        // SAFETY: all zeros is an empty ring.
        unsafe { Box::new_zeroed().assume_init() }
    }
}

impl Default for Producer {
    fn default() -> Self {
        Self::new(if cfg!(loom) { 256 } else { 4 * MAX_PAYLOAD as u32 })
    }
}

fn payload(number: usize, len: usize) -> Vec<u8> {
    // It repeats anyway, and Miri copies far faster than it counts.
    let period = Vec::from_iter((0..len.min(256)).map(|index| (index * 7 + number) as u8));
    let mut bytes = period.repeat(len.div_ceil(256));
    bytes.truncate(len);
    bytes
}

/// Pushes message `number`, if there is room.
pub(crate) fn try_push(producer: &mut Producer, ring: &Ring, number: usize, len: usize) -> bool {
    try_push_at_pace(producer, ring, (number, len), false)
}

fn try_push_at_pace(
    producer: &mut Producer,
    ring: &Ring,
    (number, len): (usize, usize),
    is_paced: bool,
) -> bool {
    let header = [number as u8; HEADER_BYTES];
    // SAFETY: each test has one producer, and keeps to the limit.
    unsafe { producer.push(ring, RecordKind::Message, (&header, &payload(number, len)), is_paced) }
}

/// Checks and releases message `number`, if it is there.
pub(crate) fn try_pop(consumer: &mut Consumer, ring: &Ring, number: usize, len: usize) -> bool {
    let Some(arrival) = consumer.peek(ring) else { return false };
    // SAFETY: just peeked, and not used after the release.
    let (header, bytes) = unsafe { consumer.take(ring, arrival) };
    assert_eq!(header, &[number as u8; HEADER_BYTES]);
    assert!(bytes == payload(number, len), "message {number} of {len} bytes changed");
    consumer.release(ring);
    true
}

#[cfg(not(loom))]
mod real {
    use super::*;

    #[test]
    fn a_small_message_fills_one_cache_line() {
        assert_eq!(size_of::<Slot>(), 128);
        assert_eq!(std::mem::offset_of!(Slot, body) + HEADER_BYTES + 32, 64);
        assert_eq!(std::mem::offset_of!(Ring, slots), 128);
        assert_eq!(std::mem::offset_of!(Ring, data), 128 + 256 * 128);
    }

    #[test]
    fn a_full_ring_refuses_until_something_is_released() {
        for (len, capacity) in [(8, 256), (MAX_PAYLOAD, DATA_BYTES as usize / MAX_PAYLOAD)] {
            let (ring, mut producer) = (Ring::boxed(), Producer::default());
            let pushed = (0..).take_while(|&number| try_push(&mut producer, &ring, number, len));
            assert_eq!(pushed.count(), capacity);
            assert!(!producer.gained_room(&ring));
            assert!(try_pop(&mut Consumer::default(), &ring, 0, len));
            assert!(producer.gained_room(&ring));
            assert!(try_push(&mut producer, &ring, capacity, len));
        }
    }

    #[test]
    fn claims_spare_what_a_full_ring_holds() {
        let (ring, mut producer) = (Ring::boxed(), Producer::default());
        let (mut consumer, mut pushed) = (Consumer::default(), 0);
        // The longest fill the ring of bytes, and the others the slots.
        let len = |number: usize| match (number / 600 % 4, number % 8) {
            (3, 0) => MAX_PAYLOAD - number % 256,
            (kind, _) => [8, INLINE_PAYLOAD, LONGEST_CLAIMED, LONGEST_CLAIMED][kind],
        };
        for taken in 0..if cfg!(miri) { 10 } else { 4800 } {
            while try_push(&mut producer, &ring, pushed, len(pushed)) {
                pushed += 1;
            }
            assert!(try_pop(&mut consumer, &ring, taken, len(taken)));
        }
    }

    #[test]
    fn a_consumer_that_keeps_up_keeps_payloads_in_the_window_and_the_rest_free() {
        let (ring, mut producer) = (Ring::boxed(), Producer::default());
        let mut consumer = Consumer::default();
        for number in 0..100 {
            assert!(try_push(&mut producer, &ring, number, MAX_PAYLOAD));
            assert!(try_pop(&mut consumer, &ring, number, MAX_PAYLOAD));
            assert!(producer.produced.offset() <= producer.window);
        }
        let pushed =
            (0..).take_while(|&it| try_push(&mut producer, &ring, it, MAX_PAYLOAD)).count();
        assert_eq!(pushed, DATA_BYTES as usize / MAX_PAYLOAD);
        assert!(!producer.gained_room(&ring));
        assert!((0..pushed).all(|number| try_pop(&mut consumer, &ring, number, MAX_PAYLOAD)));
    }

    #[test]
    fn short_payloads_keep_to_a_part_of_the_window() {
        for len in [100, 700, 1000, 1024, 2000] {
            let (ring, mut producer) = (Ring::boxed(), Producer::default());
            let mut consumer = Consumer::default();
            for number in 0..100 {
                assert!(try_push(&mut producer, &ring, number, len));
                assert!(try_pop(&mut consumer, &ring, number, len));
                assert!(producer.produced.offset() as usize <= 48 * len, "{len} bytes");
            }
        }
    }

    #[test]
    fn a_paced_stream_has_one_window_under_way() {
        let (ring, mut producer) = (Ring::boxed(), Producer::default());
        let (mut consumer, mut pushed) = (Consumer::default(), 0);
        for taken in 0..100 {
            while try_push_at_pace(&mut producer, &ring, (pushed, MAX_PAYLOAD), true) {
                pushed += 1;
            }
            assert_eq!(pushed - taken, producer.window as usize / MAX_PAYLOAD);
            assert!(try_pop(&mut consumer, &ring, taken, MAX_PAYLOAD));
        }
    }

    #[test]
    fn messages_cross_threads_whole_while_the_counters_wrap() {
        let mut random = fastrand::Rng::with_seed(1);
        let lens: Vec<usize> = (0..if cfg!(miri) { 600 } else { 20_000 })
            .map(|_| match random.u8(..50) {
                0 => random.usize(MAX_PAYLOAD - 70..=MAX_PAYLOAD),
                1..5 => random.usize(..5000),
                _ => random.usize(..=INLINE_PAYLOAD + 2),
            })
            .collect();
        let ring = Ring::boxed();
        // One lap before the wrap is lap 0, in which untouched slots look filled.
        let (slots, bytes) =
            if cfg!(miri) { (2 * SLOTS, DATA_BYTES) } else { (9 * SLOTS, 1 << 20) };
        let start = Position { slots: slots.wrapping_neg(), bytes: u32::wrapping_neg(bytes) };
        start.store(&ring.consumed.0);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let mut producer =
                    Producer { produced: start, known_consumed: start, ..Producer::default() };
                for (number, &len) in lens.iter().enumerate() {
                    let is_paced = number / 500 % 2 == 1;
                    while !try_push_at_pace(&mut producer, &ring, (number, len), is_paced) {
                        std::thread::yield_now();
                    }
                }
            });
            let mut consumer = Consumer { taken: start, backlog: 0 };
            for (number, &len) in lens.iter().enumerate() {
                while !try_pop(&mut consumer, &ring, number, len) {
                    std::thread::yield_now();
                }
            }
            assert!(consumer.peek(&ring).is_none());
        });
    }
}

#[cfg(loom)]
#[test]
fn loom_slots_and_bytes_are_reused_without_a_race() {
    // Each list laps the slots; the second also wraps the bytes, skipping their end.
    for lens in [[8, 0, 96, 8], [192, 256, 200, 8]] {
        loom::model(move || {
            let ring: std::sync::Arc<Ring> = Ring::boxed().into();
            let producer_ring = ring.clone();
            let producing = loom::thread::spawn(move || {
                let mut producer = Producer::default();
                for (number, len) in lens.into_iter().enumerate() {
                    while !try_push(&mut producer, &producer_ring, number, len) {
                        loom::thread::yield_now();
                    }
                }
            });
            let mut consumer = Consumer::default();
            for (number, len) in lens.into_iter().enumerate() {
                while !try_pop(&mut consumer, &ring, number, len) {
                    loom::thread::yield_now();
                }
            }
            producing.join().unwrap();
        });
    }
}
