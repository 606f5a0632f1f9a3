//! Short forms of the blocking collectives whose blocks have one length.

use bytemuck::Pod;
use weftlink_engine::Result;

use super::Communicator;
use crate::{Collective, Operation};

macro_rules! short_forms {
    ($(
        $name:ident($($argument:ident: $type:ty),*) $(, $in_place:ident)?;
    )*) => {$(
        #[doc = concat!("Runs [`Collective::", stringify!($name), "`].")]
        ///
        /// # Errors
        /// As for [`run`](Self::run).
        #[inline]
        pub fn $name<T: Pod>(
            &self,
            input: &[T],
            output: &mut [T],
            $($argument: $type),*
        ) -> Result<()> {
            self.run(&Collective::$name($($argument),*), (input, output))
        }

        short_forms!(@in_place $name($($argument: $type),*) $($in_place)?);
    )*};
    (@in_place $name:ident($($argument:ident: $type:ty),*)) => {};
    (@in_place $name:ident($($argument:ident: $type:ty),*) $in_place:ident) => {
        #[doc = concat!("Runs [`Collective::", stringify!($name), "`] in place.")]
        ///
        /// # Errors
        /// As for [`run`](Self::run).
        #[inline]
        pub fn $in_place<T: Pod>(&self, data: &mut [T], $($argument: $type),*) -> Result<()> {
            self.run(&Collective::$name($($argument),*), data)
        }
    };
}

impl Communicator {
    /// Returns when every rank has called it.
    ///
    /// # Errors
    /// As for [`run`](Self::run).
    #[inline]
    pub fn barrier(&self) -> Result<()> {
        self.run(&Collective::barrier(), ())
    }

    /// Copies the root's `data` to every rank's.
    ///
    /// # Errors
    /// As for [`run`](Self::run).
    #[inline]
    pub fn broadcast<T: Pod>(&self, data: &mut [T], root: usize) -> Result<()> {
        self.run(&Collective::broadcast(root), data)
    }

    short_forms! {
        allreduce(op: impl Operation<T>), allreduce_in_place;
        reduce_scatter(op: impl Operation<T>), reduce_scatter_in_place;
        allgather(), allgather_in_place;
        alltoall(), alltoall_in_place;
        reduce(op: impl Operation<T>, root: usize);
        gather(root: usize);
        scatter(root: usize);
        scan(op: impl Operation<T>);
        exclusive_scan(op: impl Operation<T>);
    }
}
