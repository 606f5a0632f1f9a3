//! A producer that says anything in its slots' words. What is lent must still lie in the ring.

use super::*;

pub(crate) fn seeds() -> Vec<Vec<u8>> {
    let lens =
        [0, 96, 97, RESTART | 97, NOTIFICATION].into_iter().chain([MAX_PAYLOAD as u32 - 1; 33]);
    vec![lens.flat_map(|len| (1 << LAP_SHIFT | len).to_le_bytes()).collect()]
}

pub(crate) fn slots(bytes: &[u8]) -> bool {
    thread_local! {
        // SAFETY: all zeros is an empty ring.
        static RING: Box<Ring> = unsafe { Box::new_zeroed().assume_init() };
    }
    RING.with(|ring| {
        let (mut consumer, start) = (Consumer::default(), (&raw const **ring).addr());
        for &word in bytes.as_chunks().0 {
            consumer.taken.slot(ring).word.store(u32::from_le_bytes(word), Release);
            let Some(arrival) = consumer.peek(ring) else { return false };
            // SAFETY: just peeked, and never released.
            let (_, payload) = unsafe { consumer.take(ring, arrival) };
            let offset = payload.as_ptr().addr() - start;
            assert!(payload.len() <= MAX_PAYLOAD && offset + payload.len() <= size_of::<Ring>());
        }
        true
    })
}
