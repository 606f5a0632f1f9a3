//! Converting a tensor from one layout to another.

use std::ffi::{c_int, c_void};

use weftlink::reshard::{Layout, Mesh, Placement};
use weftlink::{Error, Op};
use weftlink_collectives::reshard::Conversion;
use weftlink_engine::Ticket;

use crate::arguments::{self, bad, communicator, give};
use crate::requests::{start, wait};
use crate::result::{Failed, boundary};
use crate::{reductions, weftlink_comm, weftlink_data_type, weftlink_request, weftlink_result};

/// How a tensor lies along one axis of a mesh: the dimension that is split there, from 0, or one of
/// the following.
pub type weftlink_reshard_placement = c_int;

/// Each rank has the same values.
pub const WEFTLINK_RESHARD_BROADCAST: weftlink_reshard_placement = -1;
/// The tensor is the sum of what the ranks have.
pub const WEFTLINK_RESHARD_PARTIAL_SUM: weftlink_reshard_placement = -2;
/// It is the least.
pub const WEFTLINK_RESHARD_PARTIAL_MIN: weftlink_reshard_placement = -3;
/// It is the greatest.
pub const WEFTLINK_RESHARD_PARTIAL_MAX: weftlink_reshard_placement = -4;

/// A grid of ranks, and how a tensor lies on it. A rank's shard is stored by itself, with the last
/// dimension varying fastest.
#[repr(C)]
pub struct weftlink_reshard_layout {
    /// Set this to `sizeof(weftlink_reshard_layout)`.
    pub size: usize,
    /// How many axes the mesh has.
    pub axis_count: usize,
    /// The size of each.
    pub axes: *const usize,
    /// One for each.
    pub placements: *const weftlink_reshard_placement,
    /// The product of those sizes.
    pub rank_count: usize,
    /// With the last axis varying fastest.
    pub ranks: *const c_int,
    /// If it is 0, 5 rows on 4 ranks are 2, 1, 1 and 1, as in OneFlow. Otherwise they are 2, 2, 1
    /// and 0, as by `torch.chunk`.
    pub chunked: c_int,
}

/// A tensor, where it is, and where it is to be. Only the buffers have to outlast the call that it
/// is given to.
#[repr(C)]
pub struct weftlink_reshard_conversion {
    /// Set this to `sizeof(weftlink_reshard_conversion)`.
    pub size: usize,
    /// How many dimensions the tensor has.
    pub dimensions: usize,
    /// The length of each in the whole tensor.
    pub shape: *const usize,
    /// The elements' type.
    pub data_type: weftlink_data_type,
    /// The source's.
    pub from: *const weftlink_reshard_layout,
    /// The destination's.
    pub to: *const weftlink_reshard_layout,
    /// This rank's shard of the source. It is ignored if there is none.
    pub input: *const c_void,
    /// The same, of the destination. It lies apart from the input.
    pub output: *mut c_void,
}

fn placement(number: weftlink_reshard_placement) -> Result<Placement, Failed> {
    match number {
        0.. => Ok(Placement::Split(number as usize)),
        WEFTLINK_RESHARD_BROADCAST => Ok(Placement::Broadcast),
        WEFTLINK_RESHARD_PARTIAL_SUM => Ok(Placement::Partial(Op::Sum)),
        WEFTLINK_RESHARD_PARTIAL_MIN => Ok(Placement::Partial(Op::Min)),
        WEFTLINK_RESHARD_PARTIAL_MAX => Ok(Placement::Partial(Op::Max)),
        _ => Err(bad(format_args!("{number} is no weftlink_reshard_placement"))),
    }
}

/// # Safety
/// It is null, or it and its arrays are live.
unsafe fn read_layout(
    name: &str,
    layout: *const weftlink_reshard_layout,
) -> Result<Layout, Failed> {
    // SAFETY: the caller's promise.
    let (given, axes, placements, ranks) = unsafe {
        let given = arguments::sized(name, layout)?.as_ref();
        let axes = arguments::array("axes", given.axes, given.axis_count)?;
        let placements = arguments::array("placements", given.placements, given.axis_count)?;
        (given, axes, placements, arguments::array("ranks", given.ranks, given.rank_count)?)
    };
    let ranks: Vec<_> = ranks.iter().map(|&it| arguments::rank(it)).collect::<Result<_, _>>()?;
    let placements: Vec<_> =
        placements.iter().map(|&it| placement(it)).collect::<Result<_, _>>()?;
    let layout = Layout::new(&Mesh::new(axes.iter().copied(), ranks), placements);
    Ok(if given.chunked == 0 { layout } else { layout.chunked() })
}

/// # Safety
/// Both are live or null. The buffers stay valid until the ticket has ended.
unsafe fn launch(
    comm: *const weftlink_comm,
    conversion: *const weftlink_reshard_conversion,
) -> Result<Ticket, Failed> {
    // SAFETY: the caller's promise.
    unsafe {
        let comm = communicator(comm)?;
        let launch = || {
            let given = arguments::sized("conversion", conversion)?.as_ref();
            let conversion = Conversion {
                shape: arguments::array("shape", given.shape, given.dimensions)?,
                data_type: reductions::data_type(given.data_type)?,
                layouts: [&read_layout("from", given.from)?, &read_layout("to", given.to)?],
            };
            let buffers = [given.input.cast_mut().cast(), given.output.cast()];
            Ok(comm.start_raw_reshard(Ok((conversion, buffers)))?)
        };
        // The others must not wait for this rank.
        launch().inspect_err(|_| {
            let refusal = comm.start_raw_reshard(Err(Error::Argument("a bad argument".into())));
            refusal.into_iter().for_each(|it| drop(comm.channel().endpoint().wait(it)));
        })
    }
}

/// Converts a tensor from one layout to another. It is a collective, so ranks that are in neither
/// mesh call it too. If only some ranks' arguments are bad, the others get WEFTLINK_ERROR_MISMATCH.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_reshard(
    comm: *const weftlink_comm,
    conversion: *const weftlink_reshard_conversion,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call.
    boundary(|| unsafe {
        wait(communicator(comm)?, launch(comm, conversion)?, std::ptr::null_mut())
    })
}

/// Starts the same.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_start_reshard(
    comm: *const weftlink_comm,
    conversion: *const weftlink_reshard_conversion,
    request: *mut weftlink_request,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid, and the buffers until the request has ended.
    unsafe { start(request, || launch(comm, conversion)) }
}

/// Gives the elements in a rank's shard of a tensor. Unless they are NULL, `starts` and `lengths` get
/// its part of each dimension. All are 0 for a rank that is not in the mesh.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_reshard_shard(
    layout: *const weftlink_reshard_layout,
    dimensions: usize,
    shape: *const usize,
    rank: c_int,
    elements: *mut usize,
    starts: *mut usize,
    lengths: *mut usize,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid, and its arrays have an entry for each dimension.
    boundary(|| unsafe {
        give(("elements", elements), 0, || {
            let (layout, rank) = (read_layout("layout", layout)?, arguments::rank(rank)?);
            let shape = arguments::array("shape", shape, dimensions)?.to_vec();
            let shard = layout.shard(&shape, rank)?.unwrap_or_else(|| vec![0..0; dimensions]);
            for (dimension, part) in shard.into_iter().enumerate() {
                for (array, value) in [(starts, part.start), (lengths, part.len())] {
                    if !array.is_null() {
                        array.add(dimension).write(value);
                    }
                }
            }
            Ok(layout.shard_len(&shape, rank)?)
        })
    })
}
