//! Any collective, described by a struct: blocking, non-blocking or persistent.

use std::ffi::{c_char, c_int, c_void};
use std::ptr::null_mut;

use weftlink::Blocks;
use weftlink_collectives::{Call, Kind, Planned, Reduction, Untyped, UserKernel};

use crate::arguments::{self, bad, communicator, free, give, required};
use crate::requests::start;
use crate::result::{Failed, boundary};
use crate::{
    reductions, weftlink_comm, weftlink_data_type, weftlink_op, weftlink_request, weftlink_result,
};

const MAX_ELEMENT_BYTES: usize = 1 << 16;

/// Which collective a call is.
pub type weftlink_collective_kind = c_int;

/// As weftlink_barrier.
pub const WEFTLINK_BARRIER: weftlink_collective_kind = 0;
/// As weftlink_broadcast, on `output`.
pub const WEFTLINK_BROADCAST: weftlink_collective_kind = 1;
/// As weftlink_allreduce.
pub const WEFTLINK_ALLREDUCE: weftlink_collective_kind = 2;
/// As weftlink_reduce_scatter.
pub const WEFTLINK_REDUCE_SCATTER: weftlink_collective_kind = 3;
/// As weftlink_allgather.
pub const WEFTLINK_ALLGATHER: weftlink_collective_kind = 4;
/// As weftlink_alltoall.
pub const WEFTLINK_ALLTOALL: weftlink_collective_kind = 5;
/// As weftlink_reduce.
pub const WEFTLINK_REDUCE: weftlink_collective_kind = 6;
/// As weftlink_gather.
pub const WEFTLINK_GATHER: weftlink_collective_kind = 7;
/// As weftlink_scatter.
pub const WEFTLINK_SCATTER: weftlink_collective_kind = 8;
/// As weftlink_scan.
pub const WEFTLINK_SCAN: weftlink_collective_kind = 9;
/// As weftlink_exclusive_scan.
pub const WEFTLINK_EXCLUSIVE_SCAN: weftlink_collective_kind = 10;
/// A gather of `count` elements from each rank, into the root's `output_counts`.
pub const WEFTLINK_GATHER_VARYING: weftlink_collective_kind = 11;
/// A scatter of the root's `input_counts`, into `count` elements on each rank.
pub const WEFTLINK_SCATTER_VARYING: weftlink_collective_kind = 12;
/// An allgather of `count` elements, into `output_counts`, which all ranks give alike.
pub const WEFTLINK_ALLGATHER_VARYING: weftlink_collective_kind = 13;
/// A reduce-scatter of `input_counts`, which all ranks give alike, into `count` elements.
pub const WEFTLINK_REDUCE_SCATTER_VARYING: weftlink_collective_kind = 14;
/// An all-to-all of `input_counts` into `output_counts`. In place, the two must be the same.
pub const WEFTLINK_ALLTOALL_VARYING: weftlink_collective_kind = 15;

/// The user's own operation. It sets each of `count` elements of `right` to `left[i] op right[i]`,
/// and must be associative. Both lie in host memory. It runs on a thread that is in a Weftlink
/// call, outside Weftlink's locks, and must not throw.
pub type weftlink_user_op = Option<
    unsafe extern "C" fn(
        left: *const c_void,
        right: *mut c_void,
        count: usize,
        context: *mut c_void,
    ),
>;

/// A collective with its buffers. Leave as zeros what a call does not need. Only the buffers and the
/// context have to outlast the call that it is given to.
#[repr(C)]
pub struct weftlink_collective {
    /// Set this to `sizeof(weftlink_collective)`.
    pub size: usize,
    /// What to do.
    pub kind: weftlink_collective_kind,
    /// For a kind that has one.
    pub root: c_int,
    /// The call is in place if the shorter of these is this rank's block of the longer.
    pub input: *const c_void,
    /// A broadcast has only this.
    pub output: *mut c_void,
    /// The elements of the vector, or of one block.
    pub count: usize,
    /// The elements' type. Zero is a byte.
    pub data_type: weftlink_data_type,
    /// For a reduction.
    pub op: weftlink_op,
    /// For a varying kind: the elements of each rank's block of the input.
    pub input_counts: *const usize,
    /// Where those blocks start, in elements. With NULL they follow each other.
    pub input_displacements: *const usize,
    /// The same, for the output.
    pub output_counts: *const usize,
    /// The same, for the output.
    pub output_displacements: *const usize,
    /// If it is not NULL, a reduction uses this and the next three in place of `data_type` and `op`.
    pub user_op: weftlink_user_op,
    /// Its last argument.
    pub context: *mut c_void,
    /// The size of its elements, from 1 to 65,536.
    pub element_bytes: usize,
    /// If it is 0, the left operand always comes from lower ranks than the right.
    pub commutative: c_int,
    /// If it is not 0, WEFTLINK_F16 and WEFTLINK_BF16 are reduced as floats, and rounded once.
    pub accumulate_in_f32: c_int,
}

/// A collective that has been planned, and can be started many times.
pub struct weftlink_persistent(Planned);

impl weftlink_collective {
    /// How it combines elements, and their size.
    fn reduction(&self, kind: Kind) -> Result<(Reduction, Option<UserKernel>, usize), Failed> {
        let Some(combine) = self.user_op.filter(|_| kind.reduces()) else {
            let data_type = reductions::data_type(self.data_type)?;
            let reduction = match (kind.reduces(), self.accumulate_in_f32) {
                (false, _) => Reduction::None,
                (true, 0) => Reduction::BuiltIn(data_type, reductions::op(self.op)?),
                (true, _) => Reduction::Widened(data_type, reductions::op(self.op)?),
            };
            return Ok((reduction, None, data_type.size()));
        };
        let (element, context) = (self.element_bytes, self.context.expose_provenance());
        if !(1..=MAX_ELEMENT_BYTES).contains(&element) {
            return Err(bad(format_args!("element_bytes is {element}, and not 1 to 65,536")));
        }
        let kernel = UserKernel::new(move |left, right| {
            let context = std::ptr::with_exposed_provenance_mut(context);
            let count = left.len() / element;
            // SAFETY: both have that many elements, and the caller vouches for its function.
            unsafe { combine(left.as_ptr().cast(), right.as_mut_ptr().cast(), count, context) }
        });
        let commutative = self.commutative != 0;
        Ok((Reduction::User { element: element as u32, commutative }, Some(kernel), element))
    }
}

/// # Safety
/// Each array is null, or has `ranks` entries.
unsafe fn blocks(
    (name, counts): (&str, *const usize),
    displacements: *const usize,
    ranks: usize,
) -> Result<Blocks, Failed> {
    // SAFETY: the caller's promise.
    unsafe {
        let counts = arguments::array(name, counts, ranks)?;
        Ok(match displacements.is_null() {
            true => Blocks::packed(counts)?,
            false => Blocks::at(counts, arguments::array(name, displacements, ranks)?)?,
        })
    }
}

/// # Safety
/// Both are live or null.
unsafe fn plan(
    comm: *const weftlink_comm,
    collective: *const weftlink_collective,
) -> Result<Planned, Failed> {
    // SAFETY: the caller's promise.
    let (comm, given) =
        unsafe { (communicator(comm)?, arguments::sized("collective", collective)?.as_ref()) };
    let kind = Kind::ALL.get(given.kind as usize).copied();
    let kind =
        kind.ok_or_else(|| bad(format_args!("{} is no weftlink_collective_kind", given.kind)))?;
    let root = if kind.has_root() { arguments::rank(given.root)? } else { 0 };
    let (reduction, user, unit) = given.reduction(kind)?;
    let count = match kind {
        Kind::Barrier => 0,
        _ if kind.reduces() || kind.is_varying() => given.count,
        _ => given.count.saturating_mul(unit),
    };
    let call = Call { reduction, ..Call::new(kind, count).rooted_at(root) };

    let mut sides = <[Blocks; 2]>::default();
    let (input_bytes, output_bytes) = if kind.is_varying() {
        let lists = [
            (("input_counts", given.input_counts), given.input_displacements),
            (("output_counts", given.output_counts), given.output_displacements),
        ];
        let shares: [_; 2] = kind.blocks(comm.rank() == root, 2).into();
        for side in (0..2).filter(|&side| shares[side] == 2) {
            // SAFETY: the caller's promise.
            sides[side] = unsafe { blocks(lists[side].0, lists[side].1, comm.size()) }?;
        }
        let bytes =
            |side: usize| [0, count, sides[side].extent()][shares[side]].saturating_mul(unit);
        (bytes(0), bytes(1))
    } else {
        call.bytes(comm.rank(), comm.size())?
    };
    let input = arguments::buffer("the input", given.input, input_bytes)?.cast::<u8>();
    let output = arguments::buffer("the output", given.output, output_bytes)?.cast();
    Ok(comm.plan(Untyped { call, blocks: (sides, unit), user, input, output })?)
}

/// Runs a collective, and returns when this rank's part has ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_run(
    comm: *const weftlink_comm,
    collective: *const weftlink_collective,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call.
    boundary(|| unsafe { Ok(plan(comm, collective)?.run()?) })
}

/// Starts a collective. All ranks start theirs in the same order, and may wait for them in any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_start(
    comm: *const weftlink_comm,
    collective: *const weftlink_collective,
    request: *mut weftlink_request,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid, and the buffers until the request has ended.
    unsafe { start(request, || Ok(plan(comm, collective)?.start())) }
}

/// Writes the name of the algorithm that a collective would use into `size` bytes. Nothing is sent.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_algorithm(
    comm: *const weftlink_comm,
    collective: *const weftlink_collective,
    name: *mut c_char,
    size: usize,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call.
    boundary(|| unsafe { arguments::give_text(plan(comm, collective)?.algorithm(), name, size) })
}

/// Plans a collective on buffers that stay valid until it is freed. This is itself a collective. If
/// every rank's buffers are from weftlink_allocate, on one host, a direct form may be chosen.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_persistent_create(
    comm: *const weftlink_comm,
    collective: *const weftlink_collective,
    persistent: *mut *mut weftlink_persistent,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call.
    boundary(|| unsafe {
        give(("persistent", persistent), null_mut(), || {
            let mut planned = plan(comm, collective)?;
            planned.make_persistent()?;
            Ok(Box::into_raw(Box::new(weftlink_persistent(planned))))
        })
    })
}

/// Starts it on what the input now holds. Its last request must have ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_persistent_start(
    persistent: *const weftlink_persistent,
    request: *mut weftlink_request,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid, and the buffers until the request has ended.
    unsafe {
        start(request, || Ok(required("persistent", persistent.cast_mut())?.as_ref().0.start()))
    }
}

/// Frees it. A request of it runs on. NULL is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_persistent_free(
    persistent: *mut weftlink_persistent,
) -> weftlink_result {
    // SAFETY: it came from `weftlink_persistent_create`, and is not used again.
    boundary(|| unsafe { free(persistent) })
}
