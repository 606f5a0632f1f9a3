//! Collectives that do not block.

use std::marker::PhantomData;

use bytemuck::Pod;
#[cfg(doc)]
use weftlink_engine::Error;
use weftlink_engine::{InDevice, InHost, Request, Result, Scope, ScopedRequest, Ticket};
use weftlink_memory::device::{DeviceSliceMut, Gpu};

use super::Communicator;
use crate::buffers::Lent;
use crate::executor::{Background, Bound, Plan};
use crate::{Buffers, Collective, Delegated, OwnedBuffers};

/// A collective of a [`Scope`]. If it is not waited for, the scope does that at its end.
///
/// `Memory` says where its output lies: [`InHost`] or [`InDevice`].
pub struct ScopedCollective<'scope, 'env, T, Memory = InHost> {
    request: ScopedRequest<'scope, 'env>,
    output: *mut [T],
    gpu: Option<Gpu>,
    memory: PhantomData<Memory>,
}

impl<'scope, T> ScopedCollective<'scope, '_, T> {
    /// Blocks until the collective has ended, and gives back the output, or the buffer in place.
    ///
    /// # Errors
    /// As for [`Communicator::run`].
    pub fn wait(self) -> Result<&'scope mut [T]> {
        self.request.wait()?;
        // SAFETY: the slice was lent for `'scope`, and the collective, its only user, has ended.
        Ok(unsafe { &mut *self.output })
    }
}

impl<'scope, T: Pod> ScopedCollective<'scope, '_, T, InDevice> {
    /// The same, for an output in device memory.
    ///
    /// # Errors
    /// As for [`Communicator::run`].
    pub fn wait(self) -> Result<DeviceSliceMut<'scope, T>> {
        self.request.wait()?;
        let gpu = self.gpu.expect("device memory has a GPU");
        // SAFETY: the memory was lent for `'scope`, and the collective, its only user, has ended.
        Ok(unsafe { DeviceSliceMut::on(gpu, self.output) })
    }
}

impl<T, Memory> std::fmt::Debug for ScopedCollective<'_, '_, T, Memory> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("ScopedCollective").finish_non_exhaustive()
    }
}

impl Communicator {
    /// Starts a collective on buffers that the request then owns. It gives them back, with any of
    /// the errors of [`run`](Self::run).
    pub fn start<T: Pod, B: OwnedBuffers<T>>(
        &self,
        collective: &Collective<T>,
        mut buffers: B,
    ) -> Request<B> {
        let lent = buffers.lend();
        let planned = self.prepare(collective, &lent);
        // SAFETY: the request keeps the buffers, untouched, for as long as the ticket is in use.
        unsafe {
            let ticket = planned.map(|planned| self.launch(collective, planned, lent.gpus));
            Request::adopt(&self.channel, buffers, ticket)
        }
    }

    /// Starts a collective on buffers that are borrowed until the scope ends. That may be the scope
    /// of any communicator. If it ends early, the collective is cancelled, and so fails.
    ///
    /// # Errors
    /// [`Error::Length`], [`Error::RankOutOfRange`] or [`Error::UnsupportedOp`].
    pub fn start_in<'scope, 'env, T: Pod, B: Buffers<T> + 'scope>(
        &'env self,
        scope: &'scope Scope<'scope, 'env>,
        collective: &Collective<T>,
        buffers: B,
    ) -> Result<ScopedCollective<'scope, 'env, T, B::Memory>> {
        let lent = buffers.lend();
        let planned = self.prepare(collective, &lent)?;
        // SAFETY: the buffers are borrowed until the scope has ended the collective.
        let request = unsafe {
            scope.adopt(self.channel.endpoint(), self.launch(collective, planned, lent.gpus))
        };
        Ok(ScopedCollective {
            request,
            output: lent.output,
            gpu: lent.gpus[1],
            memory: PhantomData,
        })
    }

    /// The name of the algorithm that a collective would use on these buffers. Nothing is sent.
    ///
    /// # Errors
    /// As for [`start_in`](Self::start_in).
    pub fn algorithm<T: Pod>(
        &self,
        collective: &Collective<T>,
        buffers: impl Buffers<T>,
    ) -> Result<&'static str> {
        Ok(self.prepare(collective, &buffers.lend())?.0.name)
    }

    pub(super) fn prepare<T>(
        &self,
        collective: &Collective<T>,
        lent: &Lent<T>,
    ) -> Result<(Plan, Bound)> {
        let bound = self.bind(collective, lent)?;
        self.check_delegate_reaches(lent.gpus)?;
        Ok((Plan::new(&self.group, &bound)?, bound))
    }

    /// # Safety
    /// The buffers hold `T`s, on these GPUs. They stay valid, and otherwise unused, until the
    /// ticket has been waited for or cancelled.
    pub(super) unsafe fn launch<T>(
        &self,
        collective: &Collective<T>,
        planned: (Plan, Bound),
        gpus: [Option<Gpu>; 2],
    ) -> Ticket {
        let (varying, user) = (collective.varying.clone(), collective.user.clone());
        // SAFETY: the caller's promise.
        unsafe {
            if let Some(delegate) = self.delegate.as_deref().filter(|_| user.is_none()) {
                return Delegated::start(
                    self.channel.endpoint(),
                    &self.group,
                    delegate,
                    planned,
                    varying,
                );
            }
            Background::start(self.channel.endpoint(), &self.group, planned, varying, (user, gpus))
        }
    }
}
