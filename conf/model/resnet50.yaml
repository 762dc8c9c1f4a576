# ImageNet classification; 26M parameters.
name: resnet50
source: microsoft/resnet-50
