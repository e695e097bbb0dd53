"""What a job computes, as files: ONNX graphs of its loss, gradients, penalty and update, and views of its step."""
