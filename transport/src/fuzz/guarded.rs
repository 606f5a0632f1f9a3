//! A buffer that notices a write just outside it.

const GUARD: [u8; 256] = [0xa5; _];

/// Zeroed bytes between two guards, which are checked when it is dropped.
pub struct Guarded(Vec<u8>);

impl Guarded {
    /// One of `len` bytes.
    pub fn new(len: usize) -> Self {
        let mut bytes = vec![0; len + 2 * GUARD.len()];
        bytes[..GUARD.len()].copy_from_slice(&GUARD);
        bytes[GUARD.len() + len..].copy_from_slice(&GUARD);
        Self(bytes)
    }

    /// Its bytes, to lend.
    pub fn raw(&mut self) -> *mut [u8] {
        let start = self.0.as_mut_ptr().wrapping_add(GUARD.len());
        std::ptr::slice_from_raw_parts_mut(start, self.0.len() - 2 * GUARD.len())
    }

    /// What it holds.
    pub fn contents(&self) -> &[u8] {
        &self.0[GUARD.len()..self.0.len() - GUARD.len()]
    }
}

impl Drop for Guarded {
    fn drop(&mut self) {
        let is_intact = self.0.starts_with(&GUARD) && self.0.ends_with(&GUARD);
        assert!(is_intact || std::thread::panicking(), "a write landed outside its buffer");
    }
}
