//! The ImageList controller: runs each generation of the list once, through ImageJobs that the list owns.

pub mod plan;
#[cfg(test)]
mod tests;

use std::rc::Rc;

use jiff::Timestamp;

use crate::api::{ImageJob, ImageList, Kind};
use crate::cluster::{Cache, Context, Controller, Error, Next, Queue};
use crate::eraser::Eraser;

pub struct Lists {
    context: Rc<Context>,
    eraser: Rc<Eraser>,
    lists: Rc<Cache<ImageList>>,
    jobs: Rc<Cache<ImageJob>>,
    queue: Rc<Queue>,
}

impl Lists {
    pub fn new(
        context: Rc<Context>,
        eraser: Rc<Eraser>,
        lists: Rc<Cache<ImageList>>,
        jobs: Rc<Cache<ImageJob>>,
    ) -> Self {
        let queue = Rc::new(Queue::default());
        queue.wake_for(&lists, |list| [list.metadata.name.clone()]);
        queue.wake_for(&jobs, |job| job.metadata.owner_of_kind(Kind::IMAGE_LIST.name).map(|list| list.name.clone()));
        Self { context, eraser, lists, jobs, queue }
    }
}

impl Controller for Lists {
    const NAME: &'static str = "imagelist";

    fn queue(&self) -> &Queue {
        &self.queue
    }

    async fn reconcile(&self, name: &str) -> Result<Next, Error> {
        let (api, Some(list)) = (&self.context.api, self.lists.get(name)) else { return Ok(Next::default()) };
        let plan = {
            let (jobs, config) = (&self.jobs.all(), &self.eraser.active_config().config);
            plan::plan(&plan::View { list: &list, jobs, config, refusals: &api.refusals.borrow() }, Timestamp::now())
        };
        api.carry_out(&Kind::IMAGE_LIST.target(&list.metadata), plan).await
    }
}
