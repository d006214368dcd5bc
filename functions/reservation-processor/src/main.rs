//! Serves users' requests and our own follow-ups, from SQS.

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), lambda_runtime::Error> {
    gpuslice_control::serve(gpuslice_control::processor::handle).await
}
