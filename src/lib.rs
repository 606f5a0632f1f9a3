//! Messages, one-sided operations and collectives for HPC and AI clusters.
//!
//! ```
//! fn main() -> weftlink::Result<()> {
//!     let world = weftlink::init()?;
//!     let mut sum = [world.rank() as f64 + 1.0];
//!     world.allreduce_in_place(&mut sum, weftlink::Op::Sum)?;
//!     println!("rank {} of {}: the sum is {}", world.rank(), world.size(), sum[0]);
//!     Ok(())
//! }
//! ```
//!
//! Start it with `weftlink run -n 4 -- PROGRAM`, `srun`, `mpirun`, `mpiexec` or `torchrun`. On its
//! own, a program is a job of one. [`Communicator`] has every call.
//!
//! # Three forms of a call
//!
//! A *blocking* call borrows a slice. An *owned* call takes the buffer, and its [`Request`], which
//! is also a future, gives it back. A *scoped* call borrows a slice until its [`Scope`] ends.
//!
//! ```
//! let world = weftlink::init()?;
//! let next = (world.rank() + 1) % world.size();
//!
//! let request = world.start_send(vec![1u32, 2, 3], next, 7);
//! let mut received = [0u32; 3];
//! world.recv(&mut received, weftlink::Any, 7)?;
//! let (result, buffer) = request.wait();
//! result?;
//!
//! world.scope(|scope| {
//!     scope.recv(&mut received, weftlink::Any, 8)?;
//!     scope.send(&buffer, next, 8)?;
//!     Ok(())
//! })?;
//! assert_eq!(received, [1, 2, 3]);
//! # Ok::<(), weftlink::Error>(())
//! ```
//!
//! A [`Collective`] has these three forms too, and a *persistent* one.
//!
//! ```
//! use weftlink::{Collective, Op};
//!
//! let world = weftlink::init()?;
//! let sum = Collective::allreduce(Op::Sum);
//! let request = world.start(&sum, vec![1.0f32; 1000]);
//!
//! let mut step = world.persistent(&sum, (vec![0.0; 4], vec![0.0; 4]))?;
//! for value in [1.0, 2.0] {
//!     step.input_mut()?.fill(value);
//!     step.start()?;
//!     step.wait()?;
//!     assert_eq!(step.output()?[0], value * world.size() as f32);
//! }
//! let (result, sums) = request.wait();
//! result?;
//! assert_eq!(sums[0], world.size() as f32);
//! # Ok::<(), weftlink::Error>(())
//! ```
//!
//! # Windows
//!
//! A [`Window`] is memory that every rank can reach with no matching call by its owner.
//!
//! ```
//! let world = weftlink::init()?;
//! let window = world.window(8)?;
//! let turn = window.fetch_add(1, 0, 0)?;
//! world.barrier()?;
//!
//! let mut turns = [0u64];
//! window.get(&mut turns, 0, 0)?;
//! assert!(turn < turns[0] && turns[0] == world.size() as u64);
//! // No rank drops its part while another still reads it.
//! world.barrier()?;
//! # Ok::<(), weftlink::Error>(())
//! ```
//!
//! # Faults
//!
//! A dead rank, a timeout and a mismatched call are each an [`Error`] that names its cause. The
//! survivors can [`shrink`](Communicator::shrink) to a communicator of their own, and go on.
//!
//! ```
//! use weftlink::{Error, Op};
//!
//! let mut world = weftlink::init()?;
//! let survivors = loop {
//!     let mut count = [1];
//!     let has_worked = match world.allreduce_in_place(&mut count, Op::Sum) {
//!         Err(error @ Error::PeerLost { .. }) => world.abort(error).map(|()| false)?,
//!         other => other.map(|()| true)?,
//!     };
//!     // It may have failed on only some ranks.
//!     if world.agree(has_worked.into())?.flags == 1 {
//!         break count[0];
//!     }
//!     world = world.shrink()?;
//! };
//! assert_eq!(survivors, world.size() as u64);
//! # Ok::<(), weftlink::Error>(())
//! ```
//!
//! # Errors of memory
//!
//! [`SharedBuffer`], [`DeviceBuffer`] and [`Gpu`] fail with a [`transport::Error`], which `?` turns into
//! [`Error::System`].
//!
//! # What stays the same
//!
//! Every item in these pages keeps working in later releases. Hidden items, and the `weftlink-` crates
//! below this one, serve Weftlink itself and may change in any release.
//!
//! Five other crates are part of the API: `bytemuck` 1 for [`Pod`], `half` 2 for [`f16`](struct@f16) and
//! [`bf16`], `serde` 1 for [`rpc`], `futures-io` 0.3 for [`stream`], and `bitflags` 2 for [`transport`].
//!
//! # Features
//!
//! | Feature | Adds |
//! | --- | --- |
//! | `shm` (default) | Shared memory, between the ranks of one host |
//! | `tcp` (default) | TCP, over IPv4 or IPv6 |
//! | `verbs` | InfiniBand and RoCE. Building it needs the libibverbs headers and libclang |
//! | `urma` | UnifiedBus, through UMDK's `liburma`. Building it needs nothing more |
//! | `ofi` | libfabric. Building it needs its headers and libclang |
//! | `lttng` | Trace events for LTTng. Building it needs the development files of lttng-ust |
//! | `nvtx` | Ranges and marks for NVTX tools. Building it needs libclang, and no CUDA |
//! | `conformance` | `transport::conformance` and `transport::chaos`, for authors of backends |

mod agreement;
mod backends;
mod builder;
pub mod experts;
mod job_id;
pub mod kv;
pub mod lock;
mod logging;
mod offload;
mod placement;
pub mod reshard;
pub mod rpc;
mod settings;
pub mod stream;

pub use backends::{backends, find_backends};
pub use builder::{Builder, init};
pub use bytemuck::Pod;
pub use half::{bf16, f16};
pub use job_id::JobId;
pub use logging::log_to_stderr;
pub use weftlink_bootstrap::Reach;
pub use weftlink_collectives::{
    Agreement, Blocks, Buffers, Collective, Communicator, Element, Locatable, Located, Op,
    Operation, OwnedBuffers, Persistent, ScopedCollective, Tuning, UserOp,
};
pub use weftlink_engine::{
    Any, Completion, Counters, Error, InDevice, InHost, OwnedBuffer, PeerName, RailCounters,
    Request, Result, Scope, ScopedReceive, ScopedRequest, Source, StartUpError, Status, Tag,
    Window,
};
pub use weftlink_memory::SharedBuffer;
pub use weftlink_memory::device::{
    DeviceBuffer, DeviceSlice, DeviceSliceMut, Gpu, GpuInfo, Vendor,
};
pub use weftlink_tracing::set_trace_label;
/// What a backend implements.
#[doc(inline)]
pub use weftlink_transport as transport;
