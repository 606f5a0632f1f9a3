//! Where a tensor lies, for [`Communicator::reshard`](crate::Communicator::reshard).
//!
//! ```
//! use weftlink::Op;
//! use weftlink::reshard::{Layout, Mesh, Placement};
//!
//! let world = weftlink::init()?;
//! let (mesh, shape) = (Mesh::line(0..world.size()), [5, 8]);
//! let terms = Layout::new(&mesh, [Placement::Partial(Op::Sum)]);
//! let rows = Layout::new(&mesh, [Placement::Split(0)]);
//!
//! let input = vec![1.0f32; terms.shard_len(&shape, world.rank())?];
//! let mut output = vec![0.0; rows.shard_len(&shape, world.rank())?];
//! world.reshard(&shape, &terms, &rows, (&input, &mut output))?;
//! assert!(output.iter().all(|&sum| sum == world.size() as f32));
//!
//! let grid = Mesh::new([2, 2], 0..4);
//! let layout = Layout::new(&grid, [Placement::Split(0), Placement::Broadcast]);
//! assert_eq!(layout.shard(&shape, 2)?, Some(vec![3..5, 0..8]));
//! assert_eq!(layout.shard_len(&shape, 4)?, 0);
//! # Ok::<(), weftlink::Error>(())
//! ```

pub use weftlink_collectives::reshard::{Layout, Mesh, Placement};
