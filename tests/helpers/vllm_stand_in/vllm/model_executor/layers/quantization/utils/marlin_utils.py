from vllm._release import functions_of

globals().update(functions_of(__name__))
