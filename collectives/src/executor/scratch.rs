//! A collective's own memory.

use bytemuck::{Pod, Zeroable};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Line([u8; 64]);

/// Bytes that are aligned for any element.
#[derive(Default)]
pub(crate) struct Scratch(Vec<Line>);

impl Scratch {
    /// At least `len` bytes. They keep their place and contents, unless it has to grow.
    #[inline(always)]
    pub(crate) fn at_least(&mut self, len: usize) -> &mut [u8] {
        if size_of_val(&self.0[..]) < len {
            self.grow(len);
        }
        bytemuck::cast_slice_mut(&mut self.0)
    }

    #[cold]
    fn grow(&mut self, len: usize) {
        self.0 = vec![Line::zeroed(); len.div_ceil(size_of::<Line>())];
    }
}
