//! Copies between buffers whose rows do not follow each other.

use std::ptr::slice_from_raw_parts_mut;

use weftlink_engine::Result;

use super::devices::{Devices, PIECE};
use crate::reshard::Rows;

/// A call of a GPU's runtime takes about as long as moving this much. Rows that are closer are
/// moved together, with what lies between them.
const SPARSE_STRIDE: usize = 64 << 10;

/// # Safety
/// The rows are valid on the host, and those of the source lie apart from the target's.
unsafe fn copy_on_host(source: *const u8, target: *mut u8, rows: Rows) {
    #[inline(always)]
    unsafe fn each(source: *const u8, target: *mut u8, Rows { count, len, strides }: Rows) {
        for row in 0..count {
            // SAFETY: the caller's promise.
            unsafe {
                let (from, to) = (source.add(row * strides[0]), target.add(row * strides[1]));
                from.copy_to_nonoverlapping(to, len);
            }
        }
    }
    // SAFETY: the caller's promise.
    unsafe {
        // With a constant length, a short row is a load and a store, and no call.
        match rows.len {
            1 => each(source, target, Rows { len: 1, ..rows }),
            2 => each(source, target, Rows { len: 2, ..rows }),
            4 => each(source, target, Rows { len: 4, ..rows }),
            8 => each(source, target, Rows { len: 8, ..rows }),
            16 => each(source, target, Rows { len: 16, ..rows }),
            _ => each(source, target, rows),
        }
    }
}

impl Devices {
    /// # Safety
    /// Both are valid from the first row to the last, and lie apart. Nothing else uses the target,
    /// not even between the rows.
    pub(super) unsafe fn copy_rows(
        &mut self,
        source: *const u8,
        target: *mut u8,
        rows: Rows,
    ) -> Result<()> {
        let stride_on_gpu = |start, side: usize| self.holding(start).map(|_| rows.strides[side]);
        let at_once = match stride_on_gpu(source, 0).max(stride_on_gpu(target, 1)) {
            None => rows.count,
            Some(stride @ 1..SPARSE_STRIDE) => PIECE / stride,
            Some(_) => 1,
        };
        for first in (0..rows.count).step_by(at_once) {
            let rows = Rows { count: at_once.min(rows.count - first), ..rows };
            let source = source.wrapping_add(first * rows.strides[0]);
            let start = target.wrapping_add(first * rows.strides[1]);
            let target = slice_from_raw_parts_mut(start, rows.extent(1));
            // SAFETY: the caller's promise.
            unsafe {
                if rows.count == 1 {
                    self.copy(source, target)?;
                    continue;
                }
                let source = self.read(0, source, rows.extent(0))?;
                let has_gaps = rows.strides[1] > rows.len;
                let old = has_gaps.then(|| self.read(1, start, target.len())).transpose()?;
                self.write(target, |new| {
                    if let Some(old) = old.filter(|&old| old != new.cast_const().cast()) {
                        old.copy_to_nonoverlapping(new.cast(), new.len());
                    }
                    copy_on_host(source, new.cast(), rows);
                })?;
            }
        }
        Ok(())
    }
}
