//! Tasks and a virtual clock. Time passes only when every task waits for it.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use futures::future::LocalBoxFuture;
use gpuslice_core::time::Timestamp;

pub type TaskId = u64;

#[derive(Default)]
pub struct Executor {
    now: Cell<Timestamp>,
    sequence: Cell<u64>,
    running: Cell<TaskId>,
    tasks: RefCell<BTreeMap<TaskId, LocalBoxFuture<'static, ()>>>,
    timers: RefCell<BTreeMap<(Timestamp, u64), (TaskId, Waker)>>,
}

impl Executor {
    pub fn starting_at(now: Timestamp) -> Self {
        Self { now: now.into(), ..Self::default() }
    }

    pub fn now(&self) -> Timestamp {
        self.now.get()
    }

    /// A number that has not been given before.
    pub fn unique(&self) -> u64 {
        self.sequence.update(|last| last + 1);
        self.sequence.get()
    }

    pub fn spawn(&self, task: impl Future<Output = ()> + 'static) {
        let id = self.unique();
        self.tasks.borrow_mut().insert(id, Box::pin(task));
        self.timers.borrow_mut().insert((self.now(), id), (id, Waker::noop().clone()));
    }

    pub async fn sleep(&self, span: Duration) {
        let timer = (self.now() + span, self.unique());
        let mut is_set = false;
        poll_fn(|context| {
            let mut timers = self.timers.borrow_mut();
            if is_set && !timers.contains_key(&timer) {
                return Poll::Ready(());
            }
            is_set = true;
            timers.insert(timer, (self.running.get(), context.waker().clone()));
            Poll::Pending
        })
        .await;
    }

    /// Fires the next timer. False if there is none.
    pub fn step(&self) -> bool {
        let Some(((at, _), (id, waker))) = self.timers.borrow_mut().pop_first() else {
            return false;
        };
        self.now.set(at);
        // Combinators poll only those of their futures that were woken.
        waker.wake();
        let task = self.tasks.borrow_mut().remove(&id);
        self.running.set(id);
        if let Some(mut task) = task
            && task.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending()
        {
            self.tasks.borrow_mut().insert(id, task);
        }
        true
    }

    /// Tasks hold the world that holds them.
    pub fn drop_tasks(&self) {
        self.tasks.take();
        self.timers.take();
    }
}
